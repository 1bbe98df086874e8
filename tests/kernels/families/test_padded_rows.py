"""The two keys that an 8-bit weight with a k of 1368 launches, once its rows are padded."""

import pytest

from gemmtune_kernels.problem.problem import Problem


@pytest.mark.parametrize("family", ["hopper_small", "hopper_persistent"])
@pytest.mark.parametrize(
    "problem",
    [
        Problem(16, 64, 1376, "fp8"),
        Problem(16, 64, 1376, "int8"),
        Problem(16, 64, 1368, "fp8", a_dtype="bf16", b_alignment=16),
        Problem(16, 64, 1368, "int8", a_dtype="bf16", b_alignment=16),
    ],
    ids=str,
)
def test_both_hopper_families_run_them(machine, problem, family):
    launch = machine.launcher(machine.spec(problem, family=family), problem)
    verdict = machine.trial(problem).check(launch)
    assert verdict.ok, verdict
