"""Compiles many small operations as one CPU kernel.

XLA compiles and launches each fusion separately, and a solver's scalar steps make about sixty. XLA
turns a tiny loop into one kernel by tagging it with metadata, and does the same for any call with
that *mark*. The mark is not documented, so it is used only on the releases it was tested with.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr

from wcgibbs._backend.deferred import KernelTarget, deferred, detach
from wcgibbs._backend.placement import PyTree, has_mesh, needs_plain_form

T = TypeVar("T")

_TESTED = jax.__version_info__ < (0, 13)


def as_one_kernel(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` as one kernel. It must have no collective, scatter, matmul or long sum.

    XLA hands those to libraries, and refuses to compile them inside a kernel.
    """
    if not can_mark(arguments):
        return function(*arguments)
    jaxpr, closure, structure = detach(function, *arguments)
    operands, types = [*closure, *jax.tree.leaves(arguments)], [x.aval for x in jaxpr.outvars]
    results = deferred(functools.partial(marked_call, jaxpr), operands, types)
    return jax.tree.unflatten(structure, results)


def can_mark(arrays: PyTree) -> bool:
    return _TESTED and not has_mesh(arrays) and not needs_plain_form(arrays)


def marked_call(jaxpr: Jaxpr, target: KernelTarget, operands: Sequence[Array]) -> Sequence[Array]:
    """The `Kernel` that runs `jaxpr`."""
    run = functools.partial(jax.core.eval_jaxpr, jaxpr, [])
    if not (target.on_cpu and target.on_one_device):  # XLA may put a collective into the call.
        return run(*operands)
    # XLA aborts the process if a marked call leaves an operand unused. So each is returned too, and
    # is hidden behind a barrier, or a constant would be copied into the call and used from there.
    hidden = lax.optimization_barrier(operands)
    results = jax.jit(lambda *operands: (run(*operands), operands))(*hidden)
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")[0]
