"""Going through a model that vLLM has loaded, and taking the layers that we may."""

from functools import partial
from typing import Any
from unittest.mock import patch

from torch import nn
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from gemmtune._engines.gates import Gate, find_gates
from gemmtune._engines.modules import TIED, take_experts, take_linear, with_shared_weights
from gemmtune._engines.takeover import Batches, Left, Takeover
from gemmtune._engines.weights.loaded import Loaded, scale_format
from gemmtune.vllm._methods import ExpertsMethod, QuantisedMethod, dense_method
from gemmtune.vllm._weights import GPT_OSS_METHOD, read_weight
from gemmtune_kernels.formats.weight import QuantisedWeight
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.layout import Activation

_PLAIN_FORWARDS = {
    kind.forward
    for kind in (
        linear.ColumnParallelLinear,
        linear.RowParallelLinear,
        linear.ReplicatedLinear,
        ParallelLMHead,
    )
}
_EXPERTS_EPILOGUES = {
    MoEActivation.SILU: Activation.GATED_SILU,
    MoEActivation.GELU_TANH: Activation.GATED_GELU,
}
_CLAMPS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")
_HAND_TUNED_MODELS = "vllm.models."


def take_layers(
    takeover: Takeover, model: nn.Module, prefix: str, config: Any, objection: str | None
) -> None:
    gates = _gates(model)
    absorbed = {each.kv_b_proj for each in model.modules() if isinstance(each, MLAAttention)}
    tied = with_shared_weights(model)
    if any(type(each).__module__.startswith(_HAND_TUNED_MODELS) for each in model.modules()):
        objection = objection or "the model has kernels of its own, which read its weights"

    def take(name: str, layer: nn.Module) -> None:
        if objection:
            raise Left(objection)
        if layer in absorbed:
            raise Left("attention absorbs its weight")
        if layer in tied:
            raise Left(TIED)
        if isinstance(layer, RoutedExperts):
            _take_experts(takeover, name, layer, config)
        else:
            _take_linear(takeover, name, layer, gates.get(layer), config)

    for name, layer in list(model.named_modules()):
        if isinstance(layer, linear.LinearBase | ParallelLMHead | RoutedExperts):
            takeover.attempt(prefix + name, partial(take, prefix + name, layer))
    if type(getattr(model, "lm_head", None)) is VocabParallelEmbedding:
        takeover.report.left[f"{prefix}lm_head"] = TIED


def _gates(model: nn.Module) -> dict[nn.Module, Gate]:
    """An MLP may pass by its activation module, for a kernel that also quantises. Not here."""
    with patch.object(linear.LinearBase, "requires_unquantized_input", True, create=True):
        return find_gates(model, _epilogue_of)


def _epilogue_of(module: nn.Module) -> Activation | None:
    if type(module) is GeluAndMul and module.approximate == "tanh":
        return Activation.GATED_GELU
    return Activation.GATED_SILU if type(module) is SiluAndMul else None


def _take_linear(takeover: Takeover, name: str, layer: Any, gate: Gate | None, config: Any) -> None:
    if getattr(layer.forward, "__func__", None) not in _PLAIN_FORWARDS:
        raise Left(f"a {type(layer).__name__} has kernels of its own")
    if getattr(layer, "weight", None) is not None and layer.weight.ndim != 2:
        raise Left("a convolution reads its weight")
    if getattr(layer, "_retain_weight_for_gather", False):
        raise Left("a drafter gathers rows of its weight")
    is_row_parallel = isinstance(layer, linear.RowParallelLinear)
    if is_row_parallel or getattr(layer, "gather_output", False):
        gate = None  # Ranks combine their outputs before the activation.
    batches, is_head = _batches(config), isinstance(layer, ParallelLMHead)
    if is_head:
        if config.model_config.head_dtype != layer.params_dtype:
            raise Left("logits are wanted in another type than the model's")
        batches = Batches((), config.scheduler_config.max_num_seqs)

    method = layer.quant_method
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    widths = getattr(layer, "logical_widths", ())
    scales = scale_format(config.model_config.hf_config)
    weight = read_weight(Loaded(layer, method, widths, bool(gate), scales))
    if is_head and config.speculative_config and isinstance(weight, QuantisedWeight):
        raise Left("speculative decoding may read its weight")
    adds_bias = not getattr(layer, "skip_bias_add", False) and not (
        is_row_parallel and layer.tp_rank
    )
    taken = take_linear(takeover, name, layer, weight, gate, batches, adds_bias=adds_bias)

    if isinstance(weight, QuantisedWeight):
        layer.input_scale = weight.input_scale
        # Of tokens that a kernel before has quantised, our op takes only static FP8, unpadded.
        scheme = weight.activation_scheme
        takes_quantised = scheme and scheme.static and scheme.element is Element.E4M3
        layer.requires_unquantized_input = not takes_quantised or weight.padding > 0
        layer.quant_method = QuantisedMethod(taken)
    else:
        layer.quant_method = dense_method(taken, method)


def _take_experts(takeover: Takeover, name: str, layer: Any, config: Any) -> None:
    moe = layer.moe_config
    parallel, inner_n = moe.moe_parallel_config, layer.intermediate_size_per_partition
    if type(layer).forward_modular is not RoutedExperts.forward_modular:
        raise Left("it has kernels of its own")
    epilogue = _epilogue_of_experts(layer)
    if layer.apply_router_weight_on_input:
        raise Left("its experts weigh their inputs")
    if max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1 or parallel.enable_eplb:
        raise Left("its tokens or experts travel between ranks")

    method, scales = layer.quant_method, scale_format(config.model_config.hf_config)
    gate_up = read_weight(Loaded(layer, method, [inner_n] * 2, True, scales, "w13_"))
    down = read_weight(Loaded(layer, method, [layer.hidden_size], False, scales, "w2_"))
    experts = take_experts(
        takeover, name, layer, gate_up, down, epilogue, layer.expert_map, _batches(config)
    )

    moe.hidden_dim = gate_up.view().shape[-1]  # vLLM pads the tokens to this.
    layer.quant_method = ExpertsMethod(moe, experts)


def _epilogue_of_experts(layer: Any) -> Activation:
    """Other methods than gpt-oss's own differ in how they order its gate, and shard its biases."""
    is_gpt_oss = type(layer.quant_method).__name__ == GPT_OSS_METHOD
    known = (
        {MoEActivation.SWIGLUOAI: Activation.CLAMPED_SWIGLU} if is_gpt_oss else _EXPERTS_EPILOGUES
    )
    if layer.activation not in known or any(getattr(layer, each) for each in _CLAMPS):
        raise Left("the plug-in does not take its activation in this format")
    if layer.moe_config.has_bias != is_gpt_oss:
        raise Left("the plug-in takes biases only with gpt-oss's MXFP4 experts")
    return known[layer.activation]


def _batches(config: Any) -> Batches:
    captured = config.compilation_config.cudagraph_capture_sizes or ()
    return Batches(tuple(captured), config.scheduler_config.max_num_batched_tokens)
