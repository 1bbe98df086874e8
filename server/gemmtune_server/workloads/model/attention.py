"""The projections of one layer's attention."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gemmtune_server.workloads.model.config import Config, whole_number
from gemmtune_server.workloads.model.projection import Projection, Unmodelled, linear, shard
from gemmtune_server.workloads.workload import WorkloadError

_ORDINARY_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "attention")


def attention(
    config: Config, layer: int, block: dict[str, Any], tp: int
) -> Iterator[Projection | Unmodelled]:
    """`block` holds this layer's own settings, where a model's layers differ."""
    hidden = config.size("hidden_size")
    layer_type = _layer_type(config, layer)
    if block.get("no_op"):
        return
    if block.get("replace_with_linear"):
        yield linear("self_attn.linear_attn", shard("hidden_size", hidden, tp), hidden)
    elif config.count("kv_lora_rank") and layer_type != "linear_attention":
        yield from _latent(config, hidden, tp)
    elif layer_type in _ORDINARY_LAYER_TYPES:
        yield from _grouped_query(config, block, hidden, tp)
    elif layer_type == "linear_attention" and config.count("linear_num_value_heads"):
        yield from _gated_delta_net(config, hidden, tp)
    else:
        yield Unmodelled(f"{layer_type[:40]} layers", "their projections are not known")


def _layer_type(config: Config, layer: int) -> str:
    if listed := config.per_layer("layer_types", layer):
        return str(listed)
    interval = config.count("full_attention_interval") or 1
    return "linear_attention" if (layer + 1) % interval else "full_attention"


def _grouped_query(
    config: Config, block: dict[str, Any], hidden: int, tp: int
) -> Iterator[Projection]:
    heads = config.size("num_attention_heads")
    if not config.count("head_dim") and hidden % heads:
        raise WorkloadError(f"no head_dim, and {heads} heads do not divide hidden_size = {hidden}")
    head_dim = config.size("head_dim", hidden // heads)
    v_dim = config.size("v_head_dim", head_dim)
    q_heads = shard("num_attention_heads", heads, tp)

    kv_heads = _kv_heads(config, block, heads)
    repeated = tp % kv_heads == 0  # Where there are too few to go round, GPUs hold copies.
    kv_heads = 1 if repeated else shard("num_key_value_heads", kv_heads, tp)
    modules = {
        "self_attn.q_proj": q_heads * head_dim * (2 if config.flag("attn_output_gate") else 1),
        "self_attn.k_proj": kv_heads * head_dim,
        "self_attn.v_proj": kv_heads * v_dim,
    }
    qkv_bias = config.flag("qkv_bias", "attention_bias", "bias")
    yield Projection("self_attn.qkv_proj", modules, hidden, qkv_bias)
    o_bias = config.flag("o_bias", "attention_bias", "bias")
    yield linear("self_attn.o_proj", hidden, q_heads * v_dim, bias=o_bias)


def _kv_heads(config: Config, block: dict[str, Any], heads: int) -> int:
    if group := block.get("n_heads_in_group"):
        return shard("the heads", heads, whole_number("n_heads_in_group", group), "a layer")
    if own := block.get("num_key_value_heads"):
        return whole_number("num_key_value_heads", own)
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        return 1
    return config.size("num_key_value_heads", heads if config.known else None)


def _latent(config: Config, hidden: int, tp: int) -> Iterator[Projection]:
    """MLA. Every GPU computes the whole of the low-rank projections."""
    heads = shard("num_attention_heads", config.size("num_attention_heads"), tp)
    kv_rank, v_dim = config.size("kv_lora_rank"), config.size("v_head_dim")
    nope_dim, rope_dim = config.size("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    q_width = heads * (nope_dim + rope_dim)
    bias = config.flag("attention_bias")
    kv_a = "self_attn.kv_a_proj_with_mqa"
    if q_rank := config.count("q_lora_rank"):
        modules = {"self_attn.q_a_proj": q_rank, kv_a: kv_rank + rope_dim}
        yield Projection("self_attn.qkv_a_proj", modules, hidden, bias)
        yield linear("self_attn.q_b_proj", q_width, q_rank)
    else:
        yield linear("self_attn.q_proj", q_width, hidden)
        yield linear(kv_a, kv_rank + rope_dim, hidden, bias=bias)
    yield linear("self_attn.kv_b_proj", heads * (nope_dim + v_dim), kv_rank)
    yield linear("self_attn.o_proj", hidden, heads * v_dim, bias=bias)
    if config.count("index_n_heads"):
        yield from _indexer(config, hidden)


def _indexer(config: Config, hidden: int) -> Iterator[Projection]:
    """Chooses the tokens of DeepSeek's sparse attention. It is not sharded."""
    heads, head_dim = config.size("index_n_heads"), config.size("index_head_dim")
    yield linear("self_attn.indexer.wq_b", heads * head_dim, config.size("q_lora_rank"))
    yield linear("self_attn.indexer.wk", head_dim, hidden)
    yield replace(linear("self_attn.indexer.weights_proj", heads, hidden), quantisable=False)


def _gated_delta_net(config: Config, hidden: int, tp: int) -> Iterator[Projection]:
    key_heads, value_heads = (
        shard(name, config.size(name), tp)
        for name in ("linear_num_key_heads", "linear_num_value_heads")
    )
    key_width = key_heads * config.size("linear_key_head_dim")
    value_width = value_heads * config.size("linear_value_head_dim")
    yield linear("linear_attn.in_proj_qkvz", 2 * key_width + 2 * value_width, hidden)
    yield linear("linear_attn.in_proj_ba", 2 * value_heads, hidden)
    yield linear("linear_attn.out_proj", hidden, value_width)
