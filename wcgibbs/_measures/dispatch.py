"""Lets a public function choose its method by the kind of measure in its first argument.

The function's own body handles a `Measure`. `wcgibbs._continuous` adds the other methods.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def dispatched(function: F) -> F:
    """Like `functools.singledispatch`, but the first argument may also be passed by keyword."""
    methods = functools.singledispatch(function)
    first = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return methods.dispatch(type(args[0] if args else kwargs.get(first)))(*args, **kwargs)

    vars(call)["_register"] = methods.register
    return cast(F, call)


def implements(function: Callable[..., Any], kind: type) -> Callable[[F], F]:
    """Registers a method of a `dispatched` function. It must take the same arguments."""
    return vars(function)["_register"](kind)
