"""A model of cuBLAS's default kernel, for where no race has timed it."""

from gemmtune_kernels.backends.families.cost import BOTTLENECK_SHARPNESS
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.roofline import arithmetic_us, moved_bytes
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element

# Least squares on the relative error, over 48 bf16 races of an H100: Llama's layers at m ≤ 4096.
LAUNCH_US = 3.36
_MEMORY_FACTOR = 1.18
_ARITHMETIC_FACTOR = 1.35

_IDLE_ROWS_PER_EXPERT = 64
"""An expert's last tile of 128 rows is half empty."""


def in_16_bits(problem: Problem) -> Problem:
    """The GEMM that runs in a layer's place without quantisation, and without a fused epilogue."""
    element = problem.a_dtype if problem.a_dtype in HALF_ELEMENTS else Element.BF16
    return Problem(
        problem.m, problem.n, problem.k, element, groups=problem.groups, bias=problem.bias
    )


def cublas_us(problem: Problem, device: DeviceClass, matrices_read: float = 1) -> float:
    """cuBLAS has no grouped GEMM, so experts count as one launch that is as efficient as it is."""
    idle_rows = _IDLE_ROWS_PER_EXPERT * matrices_read if problem.groups else 0
    bottlenecks_us = (
        _MEMORY_FACTOR * moved_bytes(problem, matrices_read) / (device.bandwidth_gbps * 1e3),
        _ARITHMETIC_FACTOR * arithmetic_us(problem, device) * (1 + idle_rows / problem.m),
    )
    strain = sum(time_us**BOTTLENECK_SHARPNESS for time_us in bottlenecks_us)
    return float(LAUNCH_US + strain ** (1 / BOTTLENECK_SHARPNESS))
