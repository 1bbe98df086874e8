"""Which kernels a layer starts beside the kernel before."""

import pytest

from gemmtune_kernels.backends import OWN_FAMILY_NAMES, prepared
from gemmtune_kernels.backends.families import backend, kernel_of, planned
from gemmtune_kernels.planning.context import Context, Limits
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime import devices
from gemmtune_kernels.values.device import CATALOGUE, DRIVER_BYTES_PER_BLOCK

DOWN = Problem(16, 4096, 14336)
INT4 = Problem(16, 4096, 14336, "w4a16")
EXPERTS = Problem(8, 2048, 768, "w4a16", groups=128)
TALL_EXPERTS = Problem(8192, 4096, 14336, groups=8)


@pytest.fixture
def loaded(monkeypatch):
    """Loads, without a GPU, each of our candidates whose name begins so."""
    monkeypatch.setattr(planned.functions, "load", lambda *_: None)
    monkeypatch.setattr(prepared, "primary_context", lambda _: None)

    def load(card, problem, name):
        context = Context(card, problem)
        monkeypatch.setattr(
            devices, "gpu_info", lambda _: devices.GpuInfo(0, "", "", context.device, 0)
        )
        specs = (spec for spec, _ in context.candidates(Limits(families=OWN_FAMILY_NAMES)))
        return [
            backend.FamilyBackend(type(kernel_of(spec))).load(spec, problem, 0)
            for spec in specs
            if str(spec).startswith(name)
        ]

    return load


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
        (INT4, "hopper_small 16x64x128 scales_sums=1 weight_bits=4 split_k=3 stages=6", False),
        (INT4, "hopper_small 16x64x128 scales_sums=1 weight_bits=4 split_k=2", True),
        (DOWN, "streaming", False),
        (DOWN, "portable", False),
        (EXPERTS, "hopper_small 8x128x128 scales_sums=1 warp_mma=1 weight_bits=4 stages=5", True),
        (Problem(8, 2048, 768, groups=128), "hopper_small 8x64x128 stages=3", True),
        (TALL_EXPERTS, "hopper_persistent 96x256x64", False),
    ],
    ids=str,
)
def test_a_kernel_waits_if_it_needs_the_usual_places_for_its_blocks(loaded, problem, kernel, gains):
    assert {each.gains_from_overlap for each in loaded("h100", problem, kernel)} == {gains}


def test_no_kernel_waits_where_there_are_no_hopper_kernels(loaded):
    assert {each.gains_from_overlap for each in loaded("b200", DOWN, "")} == {True}


@pytest.mark.parametrize(("tokens", "most_blocks_per_sm"), [(1, 1), (2, 2)])
def test_the_blocks_of_a_few_tokens_experts_cannot_pile_up(loaded, tokens, most_blocks_per_sm):
    kernels = loaded("h100", EXPERTS.with_m(8 * tokens), "hopper_small 8x128x128")
    least_bytes = min(each.plan.shared_bytes for each in kernels if each.plan.cluster == 1)
    shared_bytes_per_sm = CATALOGUE["h100"].shared_bytes_per_sm
    assert shared_bytes_per_sm // (least_bytes + DRIVER_BYTES_PER_BLOCK) == most_blocks_per_sm
