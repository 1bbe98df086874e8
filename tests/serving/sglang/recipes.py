"""The checkpoints that SGLang loads on Hopper, with one for each model that the plug-in knows."""

import re

from tests.serving import checkpoints, formats
from tests.serving.checkpoints import Recipe


class CompressedTensors(formats.CompressedTensors):
    """SGLang may look for a merged layer by its own name, and for blocks only under `Linear`."""

    @staticmethod
    def config(patterns, plain):
        merged = {re.sub("[qkv]_proj", "qkv_proj", name) for name in plain}
        merged |= {re.sub("(gate|up)_proj", "gate_up_proj", name) for name in plain}
        config = formats.CompressedTensors.config(patterns, sorted({*plain, *merged}))
        if len(patterns) == 1:
            config["config_groups"]["group_0"]["targets"] = ["Linear"]
        return config


def _compressed(model, schemes, **settings):
    """`schemes` is by the start of a layer's name, from its number on."""
    patterns = {rf".*layers\.{place}.*_proj$": scheme for place, scheme in schemes.items()}
    return Recipe(model, CompressedTensors, patterns, settings=settings)


_AS_IN_VLLM = ("llama", "qwen2-fp16", "qwen2-awq", "llama-gptq", "llama-gptq-8", "reordered")
_AS_IN_VLLM += ("llama-fp8-static", "llama-fp8-tensor", "modelopt-fp8-static", "merged-on-disk")
_AS_IN_VLLM += ("moe", "shared", "moe-w4a16", "moe-awq", "moe-gptq", "moe-reordered")
_AS_IN_VLLM += ("moe-fp8-static", "moe-fp8-tensor", "moe-fp8-block", "moe-modelopt-fp8-static")

RECIPES = {name: checkpoints.RECIPES[name] for name in _AS_IN_VLLM} | {
    "llama-w4a16": _compressed("llama", {0: "w4a16", 1: "w4a16-zeros"}, num_hidden_layers=3),
    "qwen2-fp8": _compressed(
        "qwen2", {"0.self_attn": "fp8-static", "0.mlp": "fp8-tensor", 1: "fp8-channel"}
    ),
    "qwen3-fp8-block": _compressed("qwen3", {"": "fp8-block"}),
    "biases": _compressed(
        "llama", {0: "w4a16-32", 1: "fp8-channel"}, attention_bias=True, num_hidden_layers=3
    ),
    "odd-sizes": _compressed(
        "llama", {0: "w4a16-32", 1: "fp8-channel"}, intermediate_size=704, vocab_size=1031
    ),
    "8-bit": _compressed(
        "qwen2",
        {
            0: "int8-channel",
            1: "w8a16",
        },
    ),
    "shared-fp8": _compressed("qwen2_moe", {"": "fp8-channel"}),
    "mistral": Recipe("mistral"),
    "mixtral": Recipe("mixtral", settings={"num_local_experts": 8, "num_experts_per_tok": 4}),
}
GEMMAS = {
    "gemma2": Recipe(
        "gemma2",
        settings={
            "head_dim": 128,
            "tie_word_embeddings": True,
            "final_logit_softcapping": None,
            "hidden_act": "gelu_pytorch_tanh",
        },
    ),
    "gemma3": Recipe("gemma3_text"),
}
"""Their logits are large, and so are the errors of rounding."""
