"""Each of vLLM's kernels is verified and timed on a card."""

import pytest

from gemmtune_kernels.backends import vllm
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Effort, Outcome, TuneRequest
from gemmtune_kernels.search.search import tune

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.hopper,
    pytest.mark.skipif(not vllm.library(), reason="needs vLLM"),
]

GATED = {"activation": "gated_silu"}
GATE_UP = {"groups": 64, "a_striding": "indexed", **GATED}
GPT_OSS = {"groups": 8, "bias": True}
CLAMPED = {"a_striding": "indexed", "activation": "clamped_swiglu"}
FP8_WEIGHTS = {"dtype": "fp8", "a_dtype": "bf16"}
CASES = {
    "cublas": Problem(16, 2048, 1024, **GATED),
    "machete+marlin": Problem(16, 2048, 1024, "w4a16", bias=True, **GATED),
    # So long a sum shows what the tensor cores lose.
    "cutlass": Problem(16, 1024, 14336, "fp8", scaling="channel"),
    "cutlass+deepgemm": Problem(1, 1024, 1024, "fp8"),
    "triton_experts bf16 gate_up": Problem(128, 512, 1024, **GATE_UP),
    "triton_experts fp8 down": Problem(8, 1024, 512, "fp8", groups=64),
    "marlin_experts": Problem(128, 512, 1024, "w4a16", **GATE_UP),
    "cutlass int8": Problem(16, 2048, 1024, "int8", bias=True, activation="gated_gelu"),
    "cutlass_w4a8": Problem(16, 2048, 1024, "w4a8", **GATED),
    "machete+marlin w8a16": Problem(16, 2048, 1024, "w8a16"),
    "marlin nvfp4": Problem(16, 2048, 1024, "nvfp4", bias=True, **GATED),
    "marlin mxfp4": Problem(16, 2048, 1024, "mxfp4"),
    "marlin fp8 channel": Problem(16, 2048, 1368, **FP8_WEIGHTS, scaling="channel", b_alignment=16),
    "marlin fp8 block": Problem(16, 2048, 1024, **FP8_WEIGHTS),
    "triton_experts int8": Problem(128, 512, 1024, "int8", **GATE_UP),
    "marlin_experts nvfp4": Problem(32, 1024, 512, "nvfp4", groups=8),
    "marlin_experts mxfp4 gate_up": Problem(32, 1152, 576, "mxfp4", **GPT_OSS, **CLAMPED),
    "marlin_experts mxfp4 down": Problem(32, 576, 576, "mxfp4", **GPT_OSS),
    "marlin_experts w8a16": Problem(32, 1024, 512, "w8a16", groups=8),
    "marlin_experts fp8": Problem(32, 1024, 512, **FP8_WEIGHTS, scaling="channel", groups=8),
}


@pytest.mark.parametrize("case", CASES)
def test_the_fastest_of_its_kernels_is_the_baseline(case):
    from gemmtune_kernels.search.cuda_gpu import CudaGpu

    request = TuneRequest(problem=CASES[case], effort=Effort.QUICK, budget_s=1)
    result = tune(CudaGpu(), request)
    theirs = [candidate for candidate in result.candidates if candidate.spec in vllm.KERNELS]
    story = "\n".join(
        f"{each.spec}: {each.outcome} ({each.reason}) {each.timing}"
        for each in (*theirs, *(c for c in result.candidates if c.spec == result.spec))
    )
    print(story)

    timed = {each.spec.family: each.timing for each in theirs if each.outcome is Outcome.OUTRUN}
    assert set(timed) == {f"vllm_{name}" for name in case.split()[0].split("+")}, story
    assert result.baseline == min(timed.values(), key=lambda timing: timing.median_us), story
    assert not {result.spec, *(each.spec for each in result.runners_up)} & vllm.KERNELS.keys()
