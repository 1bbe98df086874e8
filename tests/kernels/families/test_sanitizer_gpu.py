"""compute-sanitizer on small cases of every kernel. Run as a module, this launches one group."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from gemmtune import Context, Limits, Problem, quantise_activations
from gemmtune_kernels import backends
from gemmtune_kernels.backends.families import FAMILIES
from gemmtune_kernels.dispatch import routing
from gemmtune_kernels.dispatch.quantiser import quantising_kernel
from gemmtune_kernels.runtime.arrays import CUPY
from gemmtune_kernels.runtime.compiler import compile_later
from gemmtune_kernels.runtime.devices import gpu_info
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.layout import Scaling
from gemmtune_kernels.verify.trial import Trial
from tests.kernels.families.sweep import random_case, runs_on
from tests.kernels.launching import launch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
each_tool = pytest.mark.parametrize("tool", ["memcheck", "racecheck"])

BY_NAME = {family.family: family for family in FAMILIES}
CASES_PER_FAMILY = 8
SORTING = Problem(24, 192, 1024, "w4a16", groups=9, a_striding="indexed")
SMALL = Limits(families=("hopper_small",))
STRIDINGS = (
    {},
    {"groups": 3, "a_striding": "indexed", "b_striding": "blocked"},
    {"groups": 3, "a_striding": "blocked", "b_striding": "table"},
)


def small_cases(name, device):
    kernels = [kernel for kernel in BY_NAME[name].variants() if runs_on(kernel, device)]
    for number, kernel in enumerate(kernels[:: max(len(kernels) // CASES_PER_FAMILY, 1)]):
        small_case = partial(random_case, kernel, device, 0, most_tiles=2, most_k=1024)
        try:
            yield small_case(**STRIDINGS[number % len(STRIDINGS)])
        except LookupError:  # Not every variant can gather rows.
            yield small_case()


def sanitizer_year():
    text = subprocess.check_output(["compute-sanitizer", "--version"], text=True)
    return int(re.search(r"Version (\d+)", text)[1])


def sanitize(tool, sources, *arguments):
    arch = gpu_info().device_class.arch
    for compiled in [compile_later(source, arch) for source in sources]:
        compiled.result()
    only_ours = {f"--kernel-name=kernel_name={source.symbol}" for source in sources}
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *only_ours]
    command.append("--report-api-errors=no")  # cuda-bindings asks the driver for what it may lack.
    module = [sys.executable, "-m", "tests.kernels.families.test_sanitizer_gpu", *arguments]
    return subprocess.run([*command, *module], capture_output=True, text=True)


@each_tool
@pytest.mark.parametrize("name", BY_NAME)
def test_the_sanitizer_finds_nothing_in_a_family(tool, name):
    cases = list(small_cases(name, gpu_info().device_class))
    if not cases:
        pytest.skip("needs an sm_90 GPU")
    if (tool, name) == ("racecheck", "hopper_persistent") and sanitizer_year() < 2026:
        # 2025.3 misses that one lane's arrival, after a __syncwarp, speaks for its whole warp.
        pytest.skip("needs a newer compute-sanitizer, such as CUDA 13.5's")
    run = sanitize(tool, [c.context.plan(c.spec).source for c in cases], "launch_family", name)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("launched") == len(cases)


@each_tool
def test_the_sanitizer_finds_nothing_in_the_kernels_round_a_gemm(tool):
    kernels = (*routing.kernels(Element.BF16), quantising_kernel(Element.BF16, Element.E4M3, None))
    run = sanitize(tool, [kernel.source for kernel in kernels], "launch_companions")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "launched" in run.stdout


@each_tool
@pytest.mark.hopper
def test_the_sanitizer_finds_nothing_in_a_gemm_that_sorts(tool):
    context = Context(gpu_info().device_class, SORTING)
    run = sanitize(tool, [context.plan(context.estimate(SMALL)).source], "launch_sorting")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "launched" in run.stdout


def test_the_sanitizer_does_watch_our_kernels():
    case = next(small_cases("portable", gpu_info().device_class))
    run = sanitize("memcheck", [case.context.plan(case.spec).source], "launch_overrun")
    assert "Invalid __global__ write" in run.stdout, run.stdout + run.stderr


def launch_family(name):
    for case in small_cases(name, gpu_info().device_class):
        trial = case.trial()
        launch(backends.load(case.spec, case.context.problem), trial.operands())
        CUPY.module.cuda.runtime.deviceSynchronize()
        print(f"launched {case}", flush=True)


def launch_companions():
    import numpy

    cupy, rng = CUPY.module, numpy.random.default_rng(0)
    for tokens, top_k, experts, n in ((1, 2, 8, 208), (300, 8, 140, 33)):
        ids = cupy.asarray(rng.integers(-1, experts, (tokens, top_k)))
        rows = cupy.asarray(rng.normal(size=(tokens * top_k, n)).astype(CUPY.dtype("bf16")))
        weights = cupy.asarray(rng.random((tokens, top_k), numpy.float32))
        routing.weighted_sum(rows, routing.route(ids, experts), weights, rows[:tokens].copy())
    if gpu_info().device_class.has_fp8:
        x = cupy.asarray(rng.normal(size=(5, 1232)).astype(CUPY.dtype("bf16")))
        for scaling in Scaling:
            quantise_activations(x, scaling)
    cupy.cuda.runtime.deviceSynchronize()
    print("launched")


def launch_sorting():
    kernel = backends.load(Context(gpu_info().device_class, SORTING).estimate(SMALL), SORTING)
    assert kernel.can_sort
    trial = Trial(SORTING, top_k=4)
    rows = routing.unsorted(CUPY.module.asarray([[2, -1, 8, 9]] * 6), SORTING.groups)
    launch(kernel, replace(trial.operands(), choices=rows.choices))
    assert trial.offsets.tolist() == [0, 0, 0, 6, 6, 6, 6, 6, 6, 12]
    print("launched")


def launch_overrun():
    case = next(small_cases("portable", gpu_info().device_class))
    trial, too_small = case.trial(), CUPY.empty((1,), "uint8", 0)
    operands = trial.operands()
    operands.d = operands.d._replace(address=too_small.data.ptr)
    launch(backends.load(case.spec, case.context.problem), operands)
    CUPY.module.cuda.runtime.deviceSynchronize()


if __name__ == "__main__":
    CUPY.module.cuda.set_allocator(None)  # A pool would hide overruns from memcheck.
    globals()[sys.argv[1]](*sys.argv[2:])
