"""How Hopper kernels cut up tokens that fill no whole number of tiles."""

import pytest

from gemmtune_kernels.backends.families import kernel_of
from gemmtune_kernels.backends.families.hopper_persistent import HopperPersistent
from gemmtune_kernels.problem.problem import Problem


@pytest.mark.parametrize("dtype", ["bf16", "w4a16", "w8a16", "w4a8"])
def test_no_tile_that_narrows_shares_its_weights(dtype):
    """A cluster's blocks lie whole tiles apart, so they cannot share out their rows evenly."""
    problem = Problem(512, 512, 512, dtype, groups=2)
    kernels = (kernel for kernel in HopperPersistent.variants() if kernel.reads(problem))
    assert {kernel.cluster_m for kernel in kernels if len(kernel.mma_widths(problem)) > 1} == {1}


@pytest.mark.parametrize(
    ("dtype", "params", "m", "box_rows"),
    [
        ("fp8", {"tile_m": 128, "cluster_m": 2}, 300, 44),
        ("fp8", {"tile_m": 128, "cluster_n": 2}, 100, 36),
        ("w4a16", {"tile_m": 64, "cluster_n": 1}, 100, 44),
        ("w4a16", {"tile_m": 64, "cluster_n": 2}, 100, 12),
        ("w4a16", {"tile_m": 64, "cluster_n": 1}, 128, 64),
        ("w4a16", {"tile_m": 16}, 3, 3),
    ],
)
def test_the_last_box_of_tokens_ends_where_they_do(machine, dtype, params, m, box_rows):
    problem = Problem(m, 272, 512, dtype)
    spec = machine.spec(problem, "hopper_persistent", **params)
    _, last_tokens, _ = kernel_of(spec).operand_maps(problem)
    assert last_tokens.axes[0].box_at(m) == box_rows
    verdict = machine.trial(problem).check(machine.launcher(spec, problem))
    assert verdict.ok, verdict


@pytest.mark.parametrize(("dtype", "rows"), [("bf16", 4 * 96), ("w4a16", 0)])
def test_only_16_bit_weights_limit_the_groups_that_narrow(dtype, rows):
    problem = Problem(512, 512, 512, dtype)
    kernel = next(k for k in HopperPersistent.variants() if k.tile_m == 96 and k.reads(problem))
    assert dict(kernel.source(problem).defines)["MOST_NARROWED_ROWS"] == rows


@pytest.mark.parametrize(
    ("family", "m", "groups", "split_k"),
    [
        ("hopper_persistent", 360, 0, 1),
        ("hopper_persistent", 420, 0, 2),
        ("hopper_persistent", 900, 2, 1),
        ("hopper_small", 421, 0, 3),
    ],
)
def test_tall_groups_are_right_at_full_width(machine, family, m, groups, split_k):
    """Five tiles of 96 rows share 420 as 88 each, but are multiplied at 96. Four still narrow."""
    problem = Problem(m, 128, 512, groups=groups)
    spec = machine.spec(problem, family, split_k, tile_m=96, tile_n=128)
    verdict = machine.trial(problem).check(machine.launcher(spec, problem))
    assert verdict.ok, verdict
