"""vLLM's own kernels, which a worker that has vLLM races as the baseline.

They read weights in layouts of their own, so a server takes one for a whole layer or not at all.
That is why they are not in the registry of backends: nothing can estimate, pin or launch them.
"""

from functools import cache
from importlib import metadata

from gemmtune_kernels.backends.vllm.dense import Cublas
from gemmtune_kernels.backends.vllm.experts import MarlinExperts, TritonExperts
from gemmtune_kernels.backends.vllm.integers import CutlassW4A8, Machete
from gemmtune_kernels.backends.vllm.marlin import Marlin
from gemmtune_kernels.backends.vllm.scaled import Cutlass, DeepGemm
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.spec import LaunchSpec

KERNELS = {
    kernel.spec: kernel
    for kernel in (
        Cublas(),
        Machete(),
        Marlin(),
        Cutlass(),
        CutlassW4A8(),
        DeepGemm(),
        TritonExperts(),
        MarlinExperts(),
    )
}


@cache
def library() -> str | None:
    """Such as `vllm0.26.0`, or None if vLLM is not installed. It imports nothing to tell."""
    try:
        return f"vllm{metadata.version('vllm')}"
    except metadata.PackageNotFoundError:
        return None


def baselines(problem: Problem, device: DeviceClass) -> list[LaunchSpec]:
    """Those of the installed vLLM's kernels that can run the problem."""
    installed = KERNELS.values() if library() else ()
    return [kernel.spec for kernel in installed if kernel.can_run(problem, device)]
