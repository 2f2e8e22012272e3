"""Settings for the tests and the doctests."""

import ctypes
import gc
import os
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# Nearly all of a test's time is compilation, which these flags cut to a third. Later releases lack
# the second; CI runs those, and the benchmarks' checks, with the compiler as users have it.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
        "--xla_cpu_parallel_codegen_split_count=1",
    )
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Only profilers read these.
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000, 50, 100)  # Tracing makes millions of objects that are not garbage.
matplotlib.use("agg")
np.set_printoptions(precision=3, suppress=True)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kernel", help="another build of the native kernel, such as a sanitized one")


def pytest_configure(config):
    if path := config.getoption("--kernel"):
        from wcgibbs._backend import native

        library = ctypes.CDLL(path)
        native._load = lambda: library


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The documentation's examples repeat what the tests check, in shapes of their own."""
    for item in items:
        is_page = item.name.startswith("test_the_examples_run") and "README" not in item.name
        if is_page or isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Modules share compiled kernels, until those near the limit on a process's memory maps."""
    yield
    maps = Path("/proc/self/maps")
    if not maps.exists() or maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
