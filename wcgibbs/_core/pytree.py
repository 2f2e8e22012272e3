"""Frozen dataclasses that are pytrees, and callables as static arguments."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar, dataclass_transform

import jax
from jax import export

PyTree = Annotated[Any, "pytree"]
"""A tree whose structure is the caller's, so that no static type describes it."""
T = TypeVar("T")


def static(default: Any = dataclasses.MISSING) -> Any:
    """Marks a field as part of the tree's structure, not one of its leaves."""
    return dataclasses.field(default=default, metadata={"static": True})


def assemble(cls: type[T], **fields: Any) -> T:
    """Builds an instance without running its constructor's checks."""
    instance = object.__new__(cls)
    vars(instance).update(fields)
    return instance


@dataclass_transform(frozen_default=True, eq_default=False)
def pytree_dataclass(cls: type[T]) -> type[T]:
    """Makes `cls` a frozen dataclass and registers it with JAX and with `jax.export`.

    `register_dataclass` would rerun the constructor on whatever a transformation puts in the
    leaves, and on jax 0.10.2 it confuses two classes that have as many fields.
    """
    dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(instance: T) -> tuple[list[Any], tuple[Any, ...]]:
        values = vars(instance)
        return [values[name] for name in leaves], tuple(getattr(instance, name) for name in fixed)

    def flatten_with_keys(instance: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, structure = flatten(instance)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> T:
        return assemble(cls, **dict(zip(fixed + leaves, (*structure, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    # A user's class may be defined twice, and a name can be registered for export only once.
    if not cls.__module__.startswith("wcgibbs."):
        return cls
    export.register_pytree_node_serialization(
        cls,
        serialized_name=_exported_name(cls),
        serialize_auxdata=lambda structure: json.dumps(structure).encode(),
        deserialize_auxdata=lambda text: _as_tuples(json.loads(text)),
    )
    return cls


def exportable(cls: type[T]) -> type[T]:
    """Lets `jax.export` serialise a `NamedTuple`, as it can every `pytree_dataclass`."""
    return export.register_namedtuple_serialization(cls, serialized_name=_exported_name(cls))


def _exported_name(cls: type) -> str:
    """The class's name without its private module, so that exports survive a move of the class."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"


def _as_tuples(value: Any) -> Any:
    """Restores the tuples that JSON turned into lists."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def select(condition: jax.Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` over two trees of one structure."""
    return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), chosen, otherwise)


def take(tree: T, index: Any) -> T:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


class Function:
    """A user's callable as a static argument of `jit`, hashable even if the callable is not."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        if not callable(function):
            raise ValueError(f"{name} must be a function; got {type(function).__name__}")
        self._function = function
        # A bound method is a new object at each access.
        self._identity = (
            id(getattr(function, "__self__", None)),
            id(getattr(function, "__func__", function)),
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._identity == other._identity
