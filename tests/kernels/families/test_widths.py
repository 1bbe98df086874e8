"""What `hopper/tile_queue.cuh` assumes of the widths at which a tile may be multiplied."""

import pytest

from gemmtune_kernels.backends.families.hopper_persistent import HopperPersistent
from gemmtune_kernels.problem.problem import Problem


@pytest.mark.parametrize("dtype", ["bf16", "w4a16", "w8a16", "w4a8"])
def test_no_tile_that_narrows_shares_its_weights(dtype):
    """A cluster's blocks lie whole tiles apart, so they cannot share out their rows evenly."""
    problem = Problem(512, 512, 512, dtype, groups=2)
    kernels = (kernel for kernel in HopperPersistent.variants() if kernel.reads(problem))
    assert {kernel.cluster_m for kernel in kernels if len(kernel.mma_widths(problem)) > 1} == {1}
