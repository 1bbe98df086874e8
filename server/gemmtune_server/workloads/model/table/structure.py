"""Walk through a model's layers."""

from dataclasses import replace
from typing import Any

from gemmtune_server.workloads.model.projection import Projection, Role, Split, Structure, linear
from gemmtune_server.workloads.model.table.attention import attention
from gemmtune_server.workloads.model.table.config import Config
from gemmtune_server.workloads.model.table.feed_forward import feed_forward
from gemmtune_server.workloads.workload import WorkloadError


def look_up(config: Config, has_head: bool | None) -> Structure:
    if config.flag("is_encoder_decoder"):
        raise WorkloadError(f"{config.model_type!r} is an encoder-decoder model: list its shapes")
    idle_layers = config.get("cross_attention_layers")  # These run only beside images.
    projections = [
        replace(projection, layer=f"layers.{layer}.")
        for layer in range(config.size("num_hidden_layers"))
        if not (isinstance(idle_layers, list) and layer in idle_layers)
        for projection in (
            *attention(config, layer, _block(config, layer, "attention")),
            *feed_forward(config, layer, _block(config, layer, "ffn")),
        )
    ]
    if config.flag("own_linears"):
        projections = [replace(each, is_linear=False) for each in projections]
    hidden = config.size("hidden_size")
    if (embedding := config.count("word_embed_proj_dim") or hidden) != hidden:
        projections.insert(0, linear("project_in", hidden, embedding, Split.NOTHING))
        projections.append(linear("project_out", embedding, hidden, Split.NOTHING))
    if has_head or (has_head is None and not config.flag("encoder")):
        if config.flag("encoder"):
            projections.append(linear("lm_head.dense", hidden, hidden, Split.NOTHING, bias=True))
        projections.append(_output_head(config, embedding))
    return Structure(projections, config.defaulted_sizes)


def _block(config: Config, layer: int, part: str) -> dict[str, Any]:
    block = config.per_layer("block_configs", layer) or {}
    settings = block.get(part, {}) if isinstance(block, dict) else None
    if not isinstance(settings, dict):
        raise WorkloadError(f"block_configs has no {part} object for layer {layer}")
    return settings


def _output_head(config: Config, k: int) -> Projection:
    bias = config.flag("lm_head_bias")
    head = linear("lm_head", config.size("vocab_size"), k, Split.OUTPUTS, bias=bias)
    return replace(head, role=Role.HEAD, tied=config.flag("tie_word_embeddings"))
