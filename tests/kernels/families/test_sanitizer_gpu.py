"""compute-sanitizer on small cases of every family. Run as a module, this launches them."""

import shutil
import subprocess
import sys
from functools import partial

import pytest

from gemmtune_kernels.families import FAMILIES
from gemmtune_kernels.runtime.compiler import compile_later
from gemmtune_kernels.runtime.devices import gpu_info
from gemmtune_kernels.runtime.launcher import prepare
from tests.kernels.families.sweep import random_case, runs_on

CASES_PER_FAMILY = 8
STRIDINGS = (
    {},
    {"groups": 3, "a_striding": "indexed", "b_striding": "blocked"},
    {"groups": 3, "a_striding": "blocked", "b_striding": "table"},
)


def small_cases(device):
    for family in FAMILIES:
        kernels = [kernel for kernel in family.variants() if runs_on(kernel, device)]
        for number, kernel in enumerate(kernels[:: max(len(kernels) // CASES_PER_FAMILY, 1)]):
            small_case = partial(random_case, kernel, device, 0, most_tiles=2, most_k=1024)
            try:
                yield small_case(**STRIDINGS[number % len(STRIDINGS)])
            except LookupError:  # Not every variant can gather rows.
                yield small_case()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool):
    device = gpu_info().device_class
    cases = list(small_cases(device))
    for compiled in [compile_later(c.context.plan(c.spec).source, device.arch) for c in cases]:
        compiled.result()
    only_ours = [f"--kernel-name=kernel_name={family.family}" for family in FAMILIES]
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *only_ours]
    module = "tests.kernels.families.test_sanitizer_gpu"
    run = subprocess.run([*command, sys.executable, "-m", module], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("launched") == len(cases)


def launch_small_cases():
    import cupy

    cupy.cuda.set_allocator(None)  # A pool would hide overruns from memcheck.
    for case in small_cases(gpu_info().device_class):
        trial = case.trial()
        prepare(case.spec, case.context.problem).launch(trial.operands(), 0)
        cupy.cuda.runtime.deviceSynchronize()
        print(f"launched {case}", flush=True)


if __name__ == "__main__":
    launch_small_cases()
