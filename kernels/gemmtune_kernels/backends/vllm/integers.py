"""vLLM's Hopper kernels for dense integer weights, in their faster form, without zero points."""

from importlib import import_module
from typing import Any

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
from gemmtune_kernels.formats.w4a8 import W4A8
from gemmtune_kernels.formats.w4a16 import W4A16
from gemmtune_kernels.formats.w8a16 import W8A16
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.dtypes import Element

_WHOLE_ROW = -1
_SIGN_BITS = 0x88
"""Flipping them takes 8 from both codes of a byte, and makes them signed."""
_LARGEST_GROUP_SCALE = 32
"""The greatest power of two whose product with any signed code fits in e4m3."""


class Machete(VllmKernel):
    name = "vllm_machete"

    def takes(self, problem: Problem, device: DeviceClass) -> bool:
        p = problem
        fits = p.n % 128 == 0 and p.k % 64 == 0 and group_size(p) in (_WHOLE_ROW, 64, 128)
        return device.has_wgmma and has_whole_groups(p) and not p.groups and fits

    def repack(self, problem: Problem, weight: Weight) -> Weight:
        half, given = torch_type(problem.a_dtype), in_gptq_layout(weight)
        data = custom_ops().machete_prepack_B(
            given.data, a_type=half, b_type=code_type(problem), group_scales_type=half
        )
        return given._replace(data=data)

    def bind(self, problem: Problem, tokens: Tokens) -> Gemm:
        ops, codes = custom_ops(), code_type(problem)

        def gemm(weight: Weight) -> Tensor:
            product = ops.machete_mm(
                a=tokens.data,
                b_q=weight.data,
                b_type=codes,
                b_group_scales=weight.scales,
                b_group_size=group_size(problem),
            )
            return product if weight.bias is None else product.add_(weight.bias)

        return gemm


class CutlassW4A8(VllmKernel):
    """It rounds each code times its group's scale to e4m3, so only powers of two are exact."""

    name = "vllm_cutlass_w4a8"

    def takes(self, problem: Problem, device: DeviceClass) -> bool:
        p = problem
        types = p.format is W4A8 and (p.a_dtype, p.out_dtype) == (Element.E4M3, Element.BF16)
        fits = p.group_size == 128 and p.n % 128 == 0 and p.k % 128 == 0
        return device.has_wgmma and types and not p.groups and fits

    def repack(self, problem: Problem, weight: Weight) -> Weight:
        ops, given = custom_ops(), in_gptq_layout(weight._replace(data=weight.data ^ _SIGN_BITS))
        assert given.scales is not None
        channel_scales = given.scales.float().amax(dim=0) / _LARGEST_GROUP_SCALE
        group_scales = (given.scales / channel_scales).to(torch_type(Element.E4M3))
        return Weight(
            ops.cutlass_encode_and_reorder_int4b(given.data),
            ops.cutlass_pack_scale_fp8(group_scales),
            weight.bias,
            channel_scales[:, None],
        )

    def bind(self, problem: Problem, tokens: Tokens) -> Gemm:
        ops = custom_ops()

        def gemm(weight: Weight) -> Tensor:
            product = ops.cutlass_w4a8_mm(
                a=tokens.data,
                b_q=weight.data,
                b_group_scales=weight.scales,
                b_group_size=problem.group_size,
                b_channel_scales=weight.outer_scales,
                a_token_scales=tokens.scales,
            )
            return product if weight.bias is None else product.add_(weight.bias)

        return gemm


def has_whole_groups(problem: Problem) -> bool:
    """Whether the weights are integers for 16-bit tokens, with no short last group."""
    p = problem
    return p.format in (W4A16, W8A16) and p.k % (p.group_size or p.k) == 0


def group_size(problem: Problem) -> int:
    size = problem.group_size or problem.k
    return _WHOLE_ROW if size == problem.k else size


def in_gptq_layout(weight: Weight) -> Weight:
    """Codes as int32 [words, n] with k contiguous, and scales as [groups, n] with n contiguous."""
    assert weight.scales is not None
    words = weight.data.view(import_module("torch").int32)
    return Weight(words.mT, weight.scales.mT.contiguous(), weight.bias)


def code_type(problem: Problem) -> Any:
    return scalar_type("uint4b8" if problem.format is W4A16 else "uint8b128")
