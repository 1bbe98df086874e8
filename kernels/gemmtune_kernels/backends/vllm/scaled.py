"""vLLM's kernels for dense weights and tokens that are both FP8, or both int8."""

from importlib import import_module

from gemmtune_kernels.backends.vllm.kernel import (
    Gemm,
    Tensor,
    Tokens,
    VllmKernel,
    Weight,
    custom_ops,
    torch_type,
)
from gemmtune_kernels.formats.fp8 import FP8
from gemmtune_kernels.formats.int8 import INT8
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.layout import FP8_BLOCK, Scaling
from gemmtune_kernels.values.rounding import round_up


class Cutlass(VllmKernel):
    name = "vllm_cutlass"

    def takes(self, problem: Problem, device: DeviceClass) -> bool:
        p = problem
        if p.scaling is Scaling.BLOCK and (device.arch < 90 or p.k % FP8_BLOCK):
            return False
        return is_all_8_bit(p, device) and not p.groups and p.n % 16 == 0 and p.k % 16 == 0

    def bind(self, problem: Problem, tokens: Tokens) -> Gemm:
        multiply, out_type = custom_ops().cutlass_scaled_mm, torch_type(problem.out_dtype)
        if problem.scaling is not Scaling.BLOCK:
            return lambda weight: multiply(
                tokens.data, weight.data.T, tokens.scales, weight.scales, out_type, weight.bias
            )
        scales = _by_column(tokens.scales, problem.m)

        def gemm(weight: Weight) -> Tensor:
            assert weight.scales is not None
            product = multiply(tokens.data, weight.data.T, scales, weight.scales.T, out_type)
            return product if weight.bias is None else product + weight.bias

        return gemm


class DeepGemm(VllmKernel):
    """The copy that vLLM carries, unless the package is installed too."""

    name = "vllm_deepgemm"

    def takes(self, problem: Problem, device: DeviceClass) -> bool:
        p = problem
        in_blocks = p.scaling is Scaling.BLOCK and p.n % 64 == 0 and p.k % FP8_BLOCK == 0
        on_hopper = device.has_wgmma and p.out_dtype is Element.BF16
        return is_all_8_bit(p, device) and not p.groups and in_blocks and on_hopper

    def bind(self, problem: Problem, tokens: Tokens) -> Gemm:
        # vLLM's wrapper would make every launch of the library overlap the one before it.
        library = import_module("vllm.utils.deep_gemm")._import_deep_gemm()
        if library is None:
            raise ImportError("it finds no DeepGEMM that it can import")
        a = (tokens.data, _by_column(tokens.scales, round_up(problem.m, 4)))
        out_type = torch_type(problem.out_dtype)

        def gemm(weight: Weight) -> Tensor:
            product = tokens.data.new_empty((problem.m, problem.n), dtype=out_type)
            library.fp8_gemm_nt(a, (weight.data, weight.scales), product, disable_ue8m0_cast=True)
            return product if weight.bias is None else product + weight.bias

        return gemm


def is_all_8_bit(problem: Problem, device: DeviceClass) -> bool:
    if problem.format is INT8:
        return problem.a_dtype is Element.I8
    return device.has_fp8 and problem.format is FP8 and problem.a_dtype is Element.E4M3


def _by_column(scales: Tensor, stride: int) -> Tensor:
    """As vLLM's quantiser writes block scales: with the tokens contiguous."""
    tokens, k_blocks = scales.shape
    return scales.new_zeros((k_blocks, stride)).T[:tokens].copy_(scales)
