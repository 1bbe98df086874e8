"""Going through a model that SGLang has loaded, and taking the layers that we may."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.layers import linear
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardDispatcher
from sglang.srt.layers.moe.topk import TopKOutputFormat
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from torch import Tensor, nn

from gemmtune._engines.gates import Gate
from gemmtune._engines.modules import TIED, take_experts, take_linear, with_shared_weights
from gemmtune._engines.takeover import Batches, Left, Takeover
from gemmtune._engines.weights.loaded import Loaded, read, scale_format
from gemmtune.protocol.sglang_models import SGLANG_MODELS
from gemmtune.sglang import _options
from gemmtune.sglang._methods import ExpertsMethod, LinearMethod
from gemmtune.sglang._weights import READERS, is_gpt_oss
from gemmtune_kernels.formats.weight import QuantisedWeight, Weight
from gemmtune_kernels.values.layout import Activation

_KNOWN_MODELS = {f"sglang.srt.models.{name}" for name in SGLANG_MODELS}
_PLAIN_FORWARDS = {
    kind.forward
    for kind in (linear.ColumnParallelLinear, linear.RowParallelLinear, linear.ReplicatedLinear)
}
_PLAIN_RUNNERS = ("auto", "triton", "marlin", "deep_gemm")
"""Those for experts under which gate comes before up, and the router runs on its own."""
_RUNNERS_OF_GPT_OSS = (*_PLAIN_RUNNERS, "triton_kernel")
"""The last is its default in older releases. It transposes the weights of any other format."""
_GPT_OSS_CLAMPS = (1.702, 7.0)
_EXTRAS_OF_EXPERTS = (
    "apply_router_weight_on_input",
    "gemm1_beta",
    "no_combine",
    "num_fused_shared_experts",
    "routed_scaling_factor",
    "swiglu_limit",
)


def take_layers(takeover: Takeover, model: nn.Module, runner: Any, objection: str | None) -> None:
    kind = type(model)
    if f"{kind.__module__}.{kind.__name__}" not in _KNOWN_MODELS:
        objection = objection or f"the plug-in does not know how {kind.__name__} reads it"
    tied, gates = with_shared_weights(model), _gates(model)
    head_batches, batches = _options.batches(runner.server_args)

    def take(name: str, layer: nn.Module) -> None:
        if objection:
            raise Left(objection)
        if layer in tied:
            raise Left(TIED)
        if isinstance(layer, FusedMoE):
            _take_experts(takeover, name, layer, runner, batches)
            # Some of SGLang's kernels ask the router for another form than ours read.
            block: Any = model.get_submodule(name.rpartition(".")[0])
            block.topk.topk_config.output_format = TopKOutputFormat.STANDARD
        elif isinstance(layer, ParallelLMHead):
            _take_head(takeover, name, layer, model.logits_processor, runner, head_batches)
        else:
            _take_linear(takeover, name, layer, gates.get(layer), runner, batches)

    for name, layer in list(model.named_modules()):
        if isinstance(layer, linear.LinearBase | ParallelLMHead | FusedMoE):
            takeover.attempt(name, partial(take, name, layer))
    if type(getattr(model, "lm_head", None)) is VocabParallelEmbedding:
        takeover.report.left["lm_head"] = TIED
    for mlp in model.modules():
        _close_shortcuts(mlp)


def _gates(model: nn.Module) -> dict[nn.Module, Gate]:
    """By name, since a known model's MLP branches on its batch, and so cannot be traced."""
    modules: Iterable[Any] = model.modules()
    return {
        mlp.gate_up_proj: Gate(mlp, "gate_up_proj", "act_fn", epilogue, mlp.down_proj)
        for mlp in modules
        if getattr(mlp, "gate_up_proj", None) and (epilogue := _epilogue_of(mlp))
    }


def _epilogue_of(mlp: nn.Module) -> Activation | None:
    activation: Any = getattr(mlp, "act_fn", None)
    if type(activation) is GeluAndMul and activation.approximate == "tanh":
        return Activation.GATED_GELU
    return Activation.GATED_SILU if type(activation) is SiluAndMul else None


def _close_shortcuts(mlp: Any) -> None:
    """Later releases may quantise for down as they multiply by gate and up, or as they activate."""
    layers = (getattr(mlp, name, None) for name in ("gate_up_proj", "down_proj"))
    if any(isinstance(getattr(layer, "quant_method", None), LinearMethod) for layer in layers):
        mlp._enable_silu_fp4_quant_fusion = False
        if hasattr(mlp, "dual_gemm"):
            mlp.dual_gemm.mode = None


def _take_linear(
    takeover: Takeover, name: str, layer: Any, gate: Gate | None, runner: Any, batches: Batches
) -> None:
    if type(layer).forward not in _PLAIN_FORWARDS:
        raise Left(f"a {type(layer).__name__} has kernels of its own")
    weight = _read(layer, runner, getattr(layer, "logical_widths", ()), gated=bool(gate))
    is_later_shard = isinstance(layer, linear.RowParallelLinear) and _rank_of(layer) > 0
    adds_bias = not (layer.skip_bias_add or is_later_shard)
    taken = take_linear(takeover, name, layer, weight, gate, batches, adds_bias=adds_bias)
    is_quantised = isinstance(weight, QuantisedWeight)
    layer.quant_method = LinearMethod(taken, "weight_data" if is_quantised else "weight")


def _rank_of(layer: Any) -> int:
    """Later releases hold a group in place of the number."""
    if hasattr(layer, "tp_rank"):
        return int(layer.tp_rank)
    return int(layer.tp_group.rank_in_group) if layer.tp_group else 0


def _take_head(
    takeover: Takeover, name: str, layer: Any, logits: Any, runner: Any, batches: Batches
) -> None:
    if logits.use_fp32_lm_head or getattr(logits, "use_fp32_lm_head_output", False):
        raise Left("logits are wanted in another type than the model's")
    if layer.bias is not None:
        raise Left("SGLang adds a head's bias elsewhere")
    weight = _read(layer, runner, (), gated=False)
    if isinstance(weight, QuantisedWeight):
        raise Left("SGLang reads a quantised head's weight outside its method")
    taken = takeover.linear(name, weight, None, None, layer.weight.dtype, batches)
    layer.quant_method = LinearMethod(taken, "weight")


def _take_experts(takeover: Takeover, name: str, layer: Any, runner: Any, batches: Batches) -> None:
    is_plain = type(layer) is FusedMoE and type(layer.dispatcher) is StandardDispatcher
    if not is_plain or runner.server_args.enable_eplb:
        raise Left("its tokens or experts travel between ranks")
    epilogue, backend = _epilogue_of_experts(layer), get_moe_runner_backend().value
    if backend not in (_RUNNERS_OF_GPT_OSS if is_gpt_oss(layer) else _PLAIN_RUNNERS):
        raise Left(f"its weights are laid out for --moe-runner-backend {backend}")

    inner_n = layer.intermediate_size_per_partition
    gate_up = _read(layer, runner, [inner_n] * 2, gated=True, prefix="w13_")
    down = _read(layer, runner, [layer.hidden_size], gated=False, prefix="w2_")
    expert_map = _expert_map(layer, down.data.device)
    experts = take_experts(takeover, name, layer, gate_up, down, epilogue, expert_map, batches)

    layer.dispatcher.skip_local_expert_mapping = True  # Our routing reads `expert_map`.
    layer.quant_method = ExpertsMethod(experts)


def _epilogue_of_experts(layer: Any) -> Activation:
    config, is_clamped = layer.moe_runner_config, is_gpt_oss(layer)
    if layer.with_bias != is_clamped:
        raise Left("the plug-in takes biases only with gpt-oss's MXFP4 experts")
    clamps = config.gemm1_alpha, config.gemm1_clamp_limit
    expected = _GPT_OSS_CLAMPS if is_clamped else (None, None)
    if config.activation != "silu" or not config.is_gated or clamps != expected:
        raise Left("the plug-in does not take its activation in this format")
    if extra := next((each for each in _EXTRAS_OF_EXPERTS if getattr(config, each, None)), None):
        raise Left(f"the plug-in does not take experts with {extra}")
    return Activation.CLAMPED_SWIGLU if is_clamped else Activation.GATED_SILU


def _expert_map(layer: Any, device: torch.device) -> Tensor | None:
    """Each rank holds a run of the experts."""
    if layer.moe_ep_size == 1:
        return None
    own = layer.num_local_experts
    places = torch.arange(layer.num_experts, dtype=torch.int32, device=device)
    places -= layer.moe_ep_rank * own
    return places.masked_fill((places < 0) | (places >= own), -1)


def _read(layer: Any, runner: Any, widths: Sequence[int], gated: bool, prefix: str = "") -> Weight:
    method = getattr(layer, "scheme", None) or layer.quant_method
    scales = scale_format(runner.model_config.hf_config)
    return read(
        READERS, type(method).__name__, Loaded(layer, method, widths, gated, scales, prefix)
    )
