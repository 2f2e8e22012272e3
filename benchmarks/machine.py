"""What the benchmarks ran on."""

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import jitted, race
from wcgibbs._backend import native

PEERS = ("optimistix", "skfolio", "cvxpy")


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def bandwidth(quick: bool) -> float:
    """Bytes a second at which the device sums an array far larger than its caches."""
    array = jnp.ones(2**24 if quick else 2**27, jnp.float32)
    return array.nbytes / race({"sum": jitted(jnp.sum, array)}, quick)["sum"][0]


def describe(quick: bool) -> dict[str, Any]:
    packages = ("wcgibbs", "jax", "jaxlib", "numpy", "optax", "clarabel", *PEERS)
    return {
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "processor": _processor(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "kernels": os.environ.get("WCGIBBS_KERNELS", "auto"),
        "kl_solver": native.describe() if jax.default_backend() == "cpu" else "JAX solver",
        "bytes_per_second": bandwidth(quick),
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
        "skipped_peers": [peer for peer in PEERS if version(peer) is None],
    }
