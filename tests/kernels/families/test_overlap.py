"""Which kernels a layer starts beside the kernel before."""

import pytest

from gemmtune_kernels.backends.families.planner import Planner
from gemmtune_kernels.planning.context import Context
from gemmtune_kernels.problem.problem import Problem

DOWN = Problem(16, 4096, 14336)
EXPERTS = Problem(8, 2048, 768, "w4a16", groups=128)
TALL_EXPERTS = Problem(8192, 4096, 14336, groups=8)


@pytest.mark.parametrize(
    ("problem", "kernel", "gains"),
    [
        (DOWN, "hopper_small 16x64x256 split_k=2 stages=5", True),
        (DOWN, "hopper_small 16x64x256 stages=5", False),
        (DOWN, "hopper_persistent 16x128x64 teams=2 weights_first=1 split_k=4", True),
        (DOWN.with_m(64), "hopper_persistent 16x128x64 teams=2 weights_first=1", False),
        (DOWN.with_m(64), "hopper_small 32x64x128", False),
        (DOWN.with_m(256), "hopper_persistent 128x128x64 cluster_m=2", True),
        (Problem(256, 4096, 14336, "w4a16"), "hopper_persistent 128x128x128", True),
        (DOWN, "streaming", False),
        (DOWN, "portable", False),
        (EXPERTS, "hopper_small 8x128x128 scales_sums=1 warp_mma=1 weight_bits=4 stages=5", False),
        (
            EXPERTS.with_m(32),
            "hopper_small 8x128x128 scales_sums=1 warp_mma=1 weight_bits=4 stages=5",
            True,
        ),
        (Problem(8, 2048, 768, groups=128), "hopper_small 8x64x128 stages=3", True),
        (TALL_EXPERTS, "hopper_persistent 96x256x64", False),
    ],
    ids=str,
)
def test_a_kernel_waits_if_it_needs_the_usual_places_for_its_blocks(problem, kernel, gains):
    context = Context("h100", problem)
    specs = [spec for spec, _ in context.candidates() if str(spec).startswith(kernel)]
    assert set(map(Planner(problem, context.device).gains_from_overlap, specs)) == {gains}
