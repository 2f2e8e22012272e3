"""Settings for the tests and the doctests."""

import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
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
    """Compiled kernels use up the process's memory maps if a whole run keeps them."""
    yield
    jax.clear_caches()
