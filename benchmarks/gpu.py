"""Compiles for an H100 with XLA's GPU back end, on a machine that need have no GPU.

Nothing runs, so this says nothing of time. It counts what sets the time of a program that is bound
by memory: reads of data-sized arrays, kernel launches, and scratch memory. It exits with 1 if a
count is past its target. Install the `offline-gpu` extra, on Python 3.12 or later, and run
`python -m benchmarks.gpu`.
"""

import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import wcgibbs as wg

SIZE = 10**9
OPEN_TRIPS = 2  # How often a loop of unknown length, such as a solver's, is taken to run.
_KERNELS = {"fusion", "custom-call", "copy", "sort"}
_INSTRUCTION = re.compile(
    r"%?(?P<name>[\w.-]+) = (?P<type>.*?) (?P<op>[\w-]+)\((?P<args>.*?)\)(,|$)"
)
_REFERENCE = re.compile(r"%([\w.-]+)")


class Counts(NamedTuple):
    scratch: float = math.inf  # In copies of the losses.
    reads: float = math.inf
    launches: float = math.inf


@cache
def _sharding() -> jax.sharding.Sharding:
    jax.devices()  # Loads the plug-ins.
    target = Path(__file__).with_name("h100.txtpb").read_text()
    machine = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(machine.devices[0])


def abstract(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=_sharding())


def _computations(module: str) -> dict[str, list[re.Match[str]]]:
    blocks = re.findall(
        r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", module, re.MULTILINE | re.DOTALL
    )
    return {
        "ENTRY" if entry else name: [
            m for line in body.splitlines() if (m := _INSTRUCTION.search(line))
        ]
        for entry, name, body in blocks
    }


def _data_sized(hlo_type: str) -> int:
    shapes = re.findall(r"\[([\d,]+)\]", hlo_type)
    return sum(math.prod(map(int, shape.split(","))) >= 0.9 * SIZE for shape in shapes)


def kernels_of(module: str) -> Iterator[tuple[int, int, str]]:
    """For each kernel: how often it is launched, its data-sized reads, and its line."""
    computations = _computations(module)

    def walk(name: str, repeats: int) -> Iterator[tuple[int, int, str]]:
        types = {each["name"]: each["type"] for each in computations[name]}
        for each in computations[name]:
            attributes = each.string[each.end("args") :]
            if each["op"] in _KERNELS:
                operands = set(_REFERENCE.findall(each["args"]))
                yield repeats, sum(_data_sized(types[x]) for x in operands), each.string
            elif each["op"] in ("while", "conditional", "call"):
                known = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
                trips = 1 if each["op"] != "while" else int(known[1]) if known else OPEN_TRIPS
                for called in _REFERENCE.findall(re.sub(r"condition=\S+", "", attributes)):
                    if called in computations:
                        yield from walk(called, repeats * trips)

    return walk("ENTRY", 1)


def count(function: Callable[..., Any], *arguments: Any) -> Counts:
    compiled: Any = jax.jit(function).lower(*arguments).compile()
    kernels = list(kernels_of(compiled.as_text()))
    return Counts(
        scratch=compiled.memory_analysis().temp_size_in_bytes / (4 * SIZE),
        reads=sum(repeats * reads for repeats, reads, _ in kernels),
        launches=sum(repeats for repeats, _, _ in kernels),
    )


def _gibbs_gap(source: jax.Array, table: jax.Array) -> list[jax.Array]:
    found = wg.gibbs_gap(
        wg.Measure.empirical(table), wg.Measure.empirical(source, source), table, 20, 0.1
    )
    return [found.gap, found.mutual_information, found.lautum_information]


def programs() -> dict[str, tuple[Counts, Callable[..., Any], tuple[Any, ...]]]:
    """Each with its targets and its arguments."""
    losses, gamma, groups = abstract(SIZE), abstract(), abstract(SIZE, dtype=jnp.int32)
    risk, balls = wg.worst_case_risk, wg.balls
    lean: list[wg.balls.Ball] = [
        balls.ChiSquare(),
        balls.CressieRead(1.5),
        balls.ReverseKL(),
        balls.Hellinger(),
    ]
    lean += [balls.CVaR(), balls.TotalVariation()]
    return {
        "solve": (Counts(0.05, 5), risk, (losses, gamma)),
        "weighted": (
            Counts(0.05, 12),
            lambda x, w, g: risk(x, g, weights=w),
            (losses, losses, gamma),
        ),
        "four groups": (
            Counts(1.05, 6),
            partial(wg.group_worst_case_risk, num_groups=4),
            (losses, groups, gamma),
        ),
        "256 radii": (Counts(0.5), jax.vmap(risk, (None, 0)), (losses, abstract(256))),
        "their gradient": (
            Counts(20),
            jax.grad(lambda x, gammas: jax.vmap(risk, (None, 0))(x, gammas).sum()),
            (losses, abstract(256)),
        ),
        "gibbs_gap": (Counts(launches=5000), _gibbs_gap, (abstract(8), abstract(256, 8))),
        **{
            type(ball).__name__: (Counts(0.05), partial(risk, ball=ball), (losses, gamma))
            for ball in lean
        },
        "WithinGroups": (
            Counts(0.25, launches=1500),
            lambda x, z, g: risk(x, g, ball=balls.WithinGroups(z, 4)),
            (losses, groups, gamma),
        ),
        "Moments": (
            Counts(0.35, launches=6900),
            lambda x, z, g: risk(x, g, ball=balls.Moments(z, 0.0)),
            (losses, abstract(SIZE, 2), gamma),
        ),
    }


def main(names: list[str]) -> int:
    jax.config.update("jax_platforms", "cpu")
    missed = False
    for name, (targets, function, arguments) in programs().items():
        if names and name not in names:
            continue
        line = f"{name:<16}"
        for field, found, target in zip(
            Counts._fields, count(function, *arguments), targets, strict=True
        ):
            missed |= found > target
            note = (
                ""
                if target == math.inf
                else f" ({'MISSES' if found > target else 'target'} {target:g})"
            )
            line += f"{f'{field} {found:,.4g}{note}':<34}"
        print(line.rstrip(), flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
