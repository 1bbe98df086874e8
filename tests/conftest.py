import functools

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@functools.cache
def gpu_arch():
    """The first GPU's compute capability times ten, or None."""
    try:
        import cupy

        return int(cupy.cuda.Device(0).compute_capability)
    except (ImportError, RuntimeError):
        return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_arch() is None:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and gpu_arch() != 90:
        pytest.skip("needs an sm_90 GPU")
