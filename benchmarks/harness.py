"""Interleaved timing, and the record that every measurement becomes."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax


@dataclasses.dataclass
class Record:
    """One method on one case. The first method of a case is the one the others are compared to."""

    case: str
    method: str
    size: int
    seconds: float | None = None
    error: float | None = None
    tolerance: float | None = None  # Set for wcgibbs: a larger error fails the run.
    bytes_read: int | None = None
    extra: dict[str, float] = dataclasses.field(default_factory=dict)


Suite = Callable[[bool], Iterator[Record]]


def once(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def race(calls: Mapping[str, Callable[[], Any]], quick: bool) -> dict[str, tuple[float, Any]]:
    """Each call's median time and its result.

    The calls take turns, so that a slow spell of the machine hits them all. A turn is a burst of
    calls after an untimed one, so that none is timed on the cache that another left.
    """
    results = {name: once(call)[1] for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + 4
    for turn in range(1 if quick else 40):
        for name, call in calls.items():
            first = once(call)[0]
            repeats = 0 if first > 0.2 else max(1, min(30, int(0.01 / first)))
            times[name] += [once(call)[0] for _ in range(repeats)] or [first]
        if turn >= 2 and time.perf_counter() > deadline:
            break
    return {name: (statistics.median(times[name]), results[name]) for name in calls}


def jitted(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """A call of the jitted function, on arguments that are on the device and are not constants."""
    compiled, placed = jax.jit(function), jax.device_put(arguments)
    return lambda: compiled(*placed)


def scratch_bytes(function: Callable[..., Any], *arguments: Any) -> int:
    analysis: Any = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return analysis.temp_size_in_bytes
