"""One of the two GEMMs of vLLM's experts: gate and up, or down."""

from importlib import import_module

from gemmtune_kernels.backends.vllm import marlin
from gemmtune_kernels.backends.vllm.kernel import (
    Gemm,
    Tensor,
    Tokens,
    VllmKernel,
    Weight,
    custom_ops,
    torch_type,
)
from gemmtune_kernels.backends.vllm.scaled import is_all_8_bit
from gemmtune_kernels.formats.mxfp4 import MXFP4
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.layout import FP8_BLOCK, Activation, Scaling, Striding
from gemmtune_kernels.values.rounding import ceil_div, round_up

_PACKAGE = "vllm.model_executor.layers.fused_moe"


def usual_top_k(problem: Problem) -> int:
    """A problem counts rows and not tokens, so this is what most models of its size choose."""
    return 8 if problem.groups >= 64 else 4 if problem.groups >= 32 else 2


class TritonExperts(VllmKernel):
    name = "vllm_triton_experts"

    def takes(self, problem: Problem, device: DeviceClass) -> bool:
        has_format = problem.dtype in HALF_ELEMENTS or is_all_8_bit(problem, device)
        return has_format and problem.groups > 0

    def bind(self, problem: Problem, tokens: Tokens) -> Gemm:
        assert tokens.topk_ids is not None
        p, moe = problem, import_module(f"{_PACKAGE}.fused_moe")
        in_fp8 = p.a_dtype is Element.E4M3
        block_shape = [FP8_BLOCK, FP8_BLOCK] if p.scaling is Scaling.BLOCK else None
        hidden, inner = (p.n, p.k) if _is_down(p) else (p.k, p.out_n)
        config = moe.try_get_optimal_moe_config(
            w1_shape=(p.groups, 2 * inner, hidden),
            w2_shape=(p.groups, hidden, inner),
            top_k=usual_top_k(p),
            dtype="fp8_w8a8" if in_fp8 else None,
            M=ceil_div(p.m, usual_top_k(p)),
            block_shape=block_shape,
        )
        count, top_k = tokens.topk_ids.shape
        sorted_ids, expert_ids, padded_count = moe._prepare_expert_assignment(
            tokens.topk_ids, config, count, top_k, p.groups, None
        )
        out_type, ones = torch_type(p.out_dtype), _routing_weights(tokens.topk_ids)
        compute_type = getattr(moe.tl, str(out_type).removeprefix("torch."))

        def gemm(weight: Weight) -> Tensor:
            product = tokens.data.new_empty((count, top_k, p.n), dtype=out_type)
            moe.invoke_fused_moe_triton_kernel(
                A=tokens.data,
                B=weight.data,
                C=product,
                A_scale=tokens.scales,
                B_scale=weight.scales,
                topk_weights=ones if _is_down(p) else None,
                sorted_token_ids=sorted_ids,
                expert_ids=expert_ids,
                num_tokens_post_padded=padded_count,
                mul_routed_weight=_is_down(p),
                top_k=top_k,
                config=config,
                compute_type=compute_type,
                use_fp8_w8a8=in_fp8,
                use_int8_w8a8=p.a_dtype is Element.I8,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=p.scaling is Scaling.CHANNEL,
                block_shape=block_shape,
                B_bias=weight.bias,
            )
            return product.view(p.m, p.n)

        return gemm


class MarlinExperts(VllmKernel):
    name = "vllm_marlin_experts"

    def takes(self, problem: Problem, device: DeviceClass) -> bool:
        n, k = _marlin_sizes(problem)
        return marlin.has_variant(problem) and problem.groups > 0 and n % 128 == 0 and k % 64 == 0

    def repack(self, problem: Problem, weight: Weight) -> Weight:
        p, variant, stack = problem, marlin.variant(problem), import_module("torch").stack
        weight = _padded(p, weight) if p.format is MXFP4 else weight
        experts = [
            variant.repack(p, Weight._make(None if part is None else part[e] for part in weight))
            for e in range(p.groups)
        ]
        parts = zip(*experts, strict=True)
        return Weight._make(None if each[0] is None else stack(each) for each in parts)

    def bind(self, problem: Problem, tokens: Tokens) -> Gemm:
        assert tokens.topk_ids is not None
        p, ops, codes = problem, custom_ops(), marlin.variant(problem).code_type(problem)
        (count, top_k), (n, k) = tokens.topk_ids.shape, _marlin_sizes(p)
        x = _zero_padded(tokens.data, count, k)  # In a model they come so.
        # The rule of `fused_marlin_moe`, which has no function of its own.
        block_rows = next((rows for rows in (8, 16, 32, 48) if p.m / p.groups / rows < 0.9), 64)
        align = import_module(f"{_PACKAGE}.moe_align_block_size").moe_align_block_size
        sorted_ids, expert_ids, padded_count = align(tokens.topk_ids, block_rows, p.groups)
        locks = marlin.utils().marlin_make_workspace_new(x.device, 4)
        ones = _routing_weights(tokens.topk_ids)
        return lambda weight: ops.moe_wna16_marlin_gemm(
            input=x,
            output=x.new_empty((p.m, n)),
            b_qweight=weight.data,
            b_bias=weight.bias,
            b_scales=weight.scales,
            a_scales=None,
            global_scale=weight.outer_scales,
            b_qzeros=None,
            g_idx=None,
            perm=None,
            workspace=locks,
            sorted_token_ids=sorted_ids,
            expert_ids=expert_ids,
            num_tokens_past_padded=padded_count,
            topk_weights=ones,
            moe_block_size=block_rows,
            top_k=top_k,
            mul_topk_weights=_is_down(p),
            b_q_type=codes,
            size_m=count,
            size_n=n,
            size_k=k,
            is_k_full=True,
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
        )


def _marlin_sizes(p: Problem) -> tuple[int, int]:
    """n and k. For MXFP4, vLLM pads the model's hidden size to 256 and the experts' own to 128."""
    if p.format is not MXFP4:
        return p.n, p.k
    if _is_down(p):
        return round_up(p.n, 256), round_up(p.k, 128)
    return round_up(p.n, 2 * 128), round_up(p.k, 256)


def _padded(p: Problem, weight: Weight) -> Weight:
    """MXFP4 experts at Marlin's sizes. Where gate and up lie apart, each is padded."""
    n, k = _marlin_sizes(p)
    runs = 2 if p.gated and p.activation is not Activation.CLAMPED_SWIGLU else 1

    def padded(stack: Tensor, columns: int) -> Tensor:
        return _zero_padded(stack.unflatten(1, (runs, -1)), n // runs, columns).flatten(1, 2)

    return Weight(
        padded(weight.data, k // 2),
        padded(weight.scales, k // MXFP4.group_size),
        None if weight.bias is None else padded(weight.bias[..., None], 1)[..., 0],
    )


def _zero_padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    height, width = matrix.shape[-2:]
    return import_module("torch.nn.functional").pad(matrix, (0, columns - width, 0, rows - height))


def _is_down(problem: Problem) -> bool:
    return not problem.gated and problem.a_striding is not Striding.INDEXED


def _routing_weights(topk_ids: Tensor) -> Tensor:
    """vLLM's down projection multiplies by them, and ones leave its product as it is."""
    return topk_ids.new_ones(topk_ids.shape, dtype=torch_type(Element.FP32))
