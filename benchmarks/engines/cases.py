"""The models and formats that are compared, and the engines that each comparison takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

BATCHES = (1, 16, 64, 256)
PREFILL_TOKENS = 4096
GROUP_SIZE = 128
STOCK, OURS = "stock", "gemmtune"

_SHARED = {
    "dtype": "bfloat16",
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 2 * PREFILL_TOKENS,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
LLAMA_8B: dict[str, Any] = _SHARED | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
QWEN3_30B_A3B: dict[str, Any] = _SHARED | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
}

_BYTES_PER_WEIGHT = {"bf16": 2, "w4a16": 0.5 + 2 / GROUP_SIZE, "fp8-channel": 1, "fp8-block": 1}
_WORKING_BYTES = 3584 << 20
"""What an engine needs for its CUDA context, activations, graphs and sampler."""


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    format: str
    layers: int
    rivals: dict[str, str] = field(default_factory=lambda: {STOCK: "its default"})
    """The kernel of each of stock's sides, unless its engine names one. The default is first."""

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.model

    @property
    def name(self) -> str:
        return f"experts-{self.format}" if self.has_experts else self.format

    @property
    def sides(self) -> tuple[str, ...]:
        return (*self.rivals, OURS)

    def config(self) -> dict[str, Any]:
        config = self.model | {"num_hidden_layers": self.layers}
        if self.format != "bf16":
            routers = range(self.layers if self.has_experts else 0)
            plain = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in routers)]
            config["quantization_config"] = _quantisation(self.format, plain)
        return config

    def cache_bytes(self, tokens: int) -> int:
        """Of a KV cache in bf16."""
        width: int = self.model["num_key_value_heads"] * self.model["head_dim"]
        return tokens * self.layers * 2 * width * 2

    def engine_bytes(self, cache_tokens: int) -> int:
        """About how much of the GPU's memory one engine takes."""
        size = self.model
        heads = 2 * (size["num_attention_heads"] + size["num_key_value_heads"])
        width = size["intermediate_size"]
        if self.has_experts:
            width = size["num_experts"] * size["moe_intermediate_size"]
        layer = size["hidden_size"] * (heads * size["head_dim"] + 3 * width)
        embedding_and_head = 2 * size["vocab_size"] * size["hidden_size"]
        weights = self.layers * layer * _BYTES_PER_WEIGHT[self.format] + embedding_and_head * 2
        return int(weights) + self.cache_bytes(cache_tokens) + _WORKING_BYTES


def all_cases(
    layers: int, expert_layers: int, rivals: Mapping[str, dict[str, str]]
) -> dict[str, Case]:
    """`rivals` is by the name of a case."""
    cases = [Case(LLAMA_8B, name, layers) for name in _BYTES_PER_WEIGHT]
    cases += [Case(QWEN3_30B_A3B, name, expert_layers) for name in ("bf16", "fp8-block", "w4a16")]
    return {case.name: replace(case, rivals=rivals.get(case.name, case.rivals)) for case in cases}


def _quantisation(name: str, plain_modules: list[str]) -> dict[str, Any]:
    if name == "fp8-block":
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": plain_modules,
        }
    if name == "w4a16":
        layout = "pack-quantized"
        int4 = {"type": "int", "num_bits": 4, "symmetric": True}
        scheme = {"weights": int4 | {"strategy": "group", "group_size": GROUP_SIZE}}
    else:
        layout = "float-quantized"
        fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
        scheme = {
            "weights": fp8 | {"strategy": "channel"},
            "input_activations": fp8 | {"strategy": "token", "dynamic": True},
        }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
        "ignore": plain_modules,
    }
