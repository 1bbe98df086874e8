"""Marlin, which multiplies 16-bit tokens by weights of integers, FP4 or FP8."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

from gemmtune_kernels.backends.vllm import integers
from gemmtune_kernels.backends.vllm.kernel import (
    Gemm,
    Tensor,
    Tokens,
    VllmKernel,
    Weight,
    custom_ops,
    scalar_type,
    torch_type,
)
from gemmtune_kernels.formats.fp8 import FP8
from gemmtune_kernels.formats.mxfp4 import MXFP4
from gemmtune_kernels.formats.nvfp4 import NVFP4
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS
from gemmtune_kernels.values.layout import FP8_BLOCK, Scaling

_UTILS = "vllm.model_executor.layers.quantization.utils.marlin_utils"


class Marlin(VllmKernel):
    name = "vllm_marlin"

    def takes(self, problem: Problem, device: DeviceClass) -> bool:
        return has_variant(problem) and not problem.groups and problem.k % 8 == 0

    def repack(self, problem: Problem, weight: Weight) -> Weight:
        return variant(problem).repack(problem, weight)

    def bind(self, problem: Problem, tokens: Tokens) -> Gemm:
        locks = utils().marlin_make_workspace_new(tokens.data.device)
        return variant(problem).bind(problem, tokens.data, locks)


class Variant(ABC):
    """What differs between kinds of weight. An expert's matrix is repacked as a dense one is."""

    @abstractmethod
    def reads(self, p: Problem) -> bool: ...

    @abstractmethod
    def code_type(self, p: Problem) -> Any: ...

    @abstractmethod
    def repack(self, p: Problem, matrix: Weight) -> Weight:
        """The sizes are the matrix's own, since an expert's may have been padded."""

    @abstractmethod
    def bind(self, p: Problem, tokens: Tensor, locks: Tensor) -> Gemm:
        """For a dense layer."""


class _Integers(Variant):
    def reads(self, p: Problem) -> bool:
        return integers.has_whole_groups(p)

    def code_type(self, p: Problem) -> Any:
        return integers.code_type(p)

    def repack(self, p: Problem, matrix: Weight) -> Weight:
        marlin, size, given = utils(), integers.group_size(p), _sizes(p, matrix)
        data, scales, bias, _ = integers.in_gptq_layout(matrix)
        n, k = marlin.marlin_padded_nk(*given, size)
        data = marlin.marlin_pad_qweight(data.contiguous(), *given, n, k)
        scales = marlin.marlin_pad_scales(scales, *given, n, k, size)
        if bias is not None:
            bias = marlin.marlin_permute_bias(marlin.marlin_pad_dim(bias, len(bias), n))
        no_order, bits = data.new_empty(0), p.format.element.bits
        return Weight(
            custom_ops().gptq_marlin_repack(data, no_order, size_k=k, size_n=n, num_bits=bits),
            marlin.marlin_permute_scales(scales, size_k=k, size_n=n, group_size=size),
            bias,
        )

    def bind(self, p: Problem, tokens: Tensor, locks: Tensor) -> Gemm:
        marlin, codes = utils(), self.code_type(p)
        absent = marlin.marlin_make_empty_g_idx(tokens.device)
        return lambda weight: marlin.apply_gptq_marlin_linear(
            input=tokens,
            weight=weight.data,
            weight_scale=weight.scales,
            weight_zp=absent,
            g_idx=absent,
            g_idx_sort_indices=absent,
            workspace=locks,
            wtype=codes,
            output_size_per_partition=p.n,
            input_size_per_partition=p.k,
            is_k_full=True,
            bias=weight.bias,
        )


class _Fp4(Variant):
    def reads(self, p: Problem) -> bool:
        return any(p.format is each and p.k % each.group_size == 0 for each in (NVFP4, MXFP4))

    def code_type(self, p: Problem) -> Any:
        return scalar_type("float4_e2m1f")

    def repack(self, p: Problem, matrix: Weight) -> Weight:
        layer = _layer_holding(p, matrix)
        if matrix.outer_scales is not None:  # vLLM tells NVFP4 by it.
            layer.weight_global_scale = matrix.outer_scales
        utils("_fp4").prepare_fp4_layer_for_marlin(layer)
        return _held_by(layer)

    def bind(self, p: Problem, tokens: Tensor, locks: Tensor) -> Gemm:
        multiply = utils("_fp4").apply_fp4_marlin_linear
        return lambda weight: multiply(
            input=tokens,
            weight=weight.data,
            weight_scale=weight.scales,
            weight_global_scale=weight.outer_scales,
            workspace=locks,
            size_n=p.n,
            size_k=p.k,
            bias=weight.bias,
        )


class _Fp8(Variant):
    def reads(self, p: Problem) -> bool:
        has_whole_groups = p.scaling is not Scaling.BLOCK or p.k % FP8_BLOCK == 0
        return p.format is FP8 and p.a_dtype in HALF_ELEMENTS and has_whole_groups

    def code_type(self, p: Problem) -> Any:
        return scalar_type("float8_e4m3fn")

    def repack(self, p: Problem, matrix: Weight) -> Weight:
        layer = _layer_holding(p, matrix)
        layer.weight_block_size = [FP8_BLOCK, FP8_BLOCK] if p.scaling is Scaling.BLOCK else None
        utils("_fp8").prepare_fp8_layer_for_marlin(layer, size_k_first=False)
        return _held_by(layer)

    def bind(self, p: Problem, tokens: Tensor, locks: Tensor) -> Gemm:
        multiply = utils("_fp8").apply_fp8_marlin_linear
        return lambda weight: multiply(
            input=tokens,
            weight=weight.data,
            weight_scale=weight.scales,
            workspace=locks,
            size_n=p.n,
            size_k=p.k,
            bias=weight.bias,
        )


_VARIANTS = (_Integers(), _Fp4(), _Fp8())


def has_variant(problem: Problem) -> bool:
    return any(each.reads(problem) for each in _VARIANTS)


def variant(problem: Problem) -> Variant:
    return next(each for each in _VARIANTS if each.reads(problem))


def utils(suffix: str = "") -> Any:
    return import_module(_UTILS + suffix)


def _sizes(p: Problem, matrix: Weight) -> tuple[int, int]:
    n, row_bytes = matrix.data.shape
    return n, row_bytes * 8 // p.format.element.bits


def _layer_holding(p: Problem, matrix: Weight) -> Any:
    """As much of a loaded layer as vLLM's functions for FP4 and FP8 read."""
    layer = import_module("torch").nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition = _sizes(p, matrix)
    layer.params_dtype = layer.orig_dtype = torch_type(p.a_dtype)
    layer.weight, layer.weight_scale, layer.bias = matrix.data, matrix.scales, matrix.bias
    return layer


def _held_by(layer: Any) -> Weight:
    names = ("weight", "weight_scale", "bias", "weight_global_scale")
    tensors = (getattr(layer, name, None) for name in names)
    return Weight._make(None if each is None else each.data for each in tensors)
