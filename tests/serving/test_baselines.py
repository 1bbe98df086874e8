"""The kernels that a worker races as baselines get operands that vLLM takes, and that are right."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from gemmtune_kernels.problem.problem import Problem

GATED = {"activation": "gated_silu", "bias": True}
GATE_UP = {"groups": 3, "a_striding": "indexed", **GATED}
FP8_WEIGHTS = {"dtype": "fp8", "a_dtype": "bf16"}
PROBLEMS = [
    Problem(5, 128, 256, "w4a16", **GATED),
    Problem(5, 128, 256, "w8a16", **GATED),
    Problem(5, 80, 200, "w8a16", group_size=200, a_dtype="fp16"),
    Problem(5, 128, 256, "w4a8", **GATED),
    Problem(5, 128, 256, "int8", activation="gated_gelu", bias=True),
    Problem(5, 128, 256, "nvfp4", **GATED),
    Problem(5, 80, 208, "nvfp4", a_dtype="fp16", bias=True),
    Problem(5, 80, 224, "mxfp4", **GATED),
    Problem(5, 256, 256, **FP8_WEIGHTS, **GATED),
    Problem(5, 80, 200, **FP8_WEIGHTS, scaling="channel", b_alignment=16),
    Problem(6, 128, 256, "w4a16", **GATE_UP),
    Problem(6, 128, 256, "w8a16", groups=3),
    Problem(6, 128, 256, "nvfp4", **GATE_UP),
    Problem(6, 128, 256, **FP8_WEIGHTS, scaling="channel", **GATE_UP),
    Problem(6, 192, 96, "mxfp4", **GATE_UP),
    Problem(6, 192, 96, "mxfp4", **GATE_UP | {"activation": "clamped_swiglu"}),
    Problem(6, 96, 96, "mxfp4", groups=3, bias=True),
]


def _call(name, *arguments):
    from tests.serving import cpu_baselines

    return getattr(cpu_baselines, name)(*arguments)


@pytest.fixture(scope="module")
def call():
    """Calls a function of `cpu_baselines`, in the one process that imports it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *arguments: process.submit(_call, *arguments).result()


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_each_is_right_and_is_not_with_its_neighbours_codes_or_scales(call, problem):
    reasons = call("verdicts", problem, None)
    assert reasons and not any(any(each) for each in reasons.values()), reasons
    for spoilt in ("data", "scales"):
        assert all(all(each) for each in call("verdicts", problem, spoilt).values()), spoilt


def test_the_benchmarks_peers_are_right(call):
    assert len(call("check_peers")) == 3
