"""The checkpoints that SGLang loads on Hopper, with one for each model that the plug-in knows."""

import re
from dataclasses import replace
from importlib import metadata

import pytest

from gemmtune._engines.servers import SGLANG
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


class W4A8Experts(CompressedTensors):
    """SGLang reads their scheme, the last, under `Linear`, and their layout as the whole's."""

    @staticmethod
    def config(patterns, plain):
        config = CompressedTensors.config(patterns, plain)
        *_, experts = config["config_groups"].values()
        experts["targets"] = ["Linear"]
        return config | {"format": experts["format"]}


class SharedGlobalScales(formats.ModelOpt):
    quantiser = formats.OneGlobalScale


def _compressed(model, schemes, **settings):
    """`schemes` is by the start of a layer's name, from its number on."""
    patterns = {rf".*layers\.{place}.*_proj$": scheme for place, scheme in schemes.items()}
    return Recipe(model, CompressedTensors, patterns, settings=settings)


_AS_IN_VLLM = ("llama", "qwen2-fp16", "qwen2-awq", "llama-gptq", "llama-gptq-8", "reordered")
_AS_IN_VLLM += ("llama-fp8-static", "llama-fp8-tensor", "modelopt-fp8-static", "merged-on-disk")
_AS_IN_VLLM += ("moe", "shared", "moe-w4a16", "moe-awq", "moe-gptq", "moe-reordered")
_AS_IN_VLLM += ("moe-fp8-static", "moe-fp8-tensor", "moe-fp8-block", "moe-modelopt-fp8-static")
_AS_IN_VLLM += ("modelopt-nvfp4",)
EXPERTS = r".*experts.*_proj$"
_SCALED_QUERIES = {
    "rope_type": "yarn",
    "factor": 2.0,
    "original_max_position_embeddings": 256,
    "rope_theta": 1e6,
    "llama_4_scaling_beta": 0.1,
}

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
    "fp8-weights": _compressed("llama", {"": "fp8-weights"}),
    "moe-w4a8": Recipe(
        "qwen3_moe",
        W4A8Experts,
        {r".*self_attn.*_proj$": "fp8-tensor-weights", EXPERTS: "w4a8"},
        settings={"moe_intermediate_size": 512},
    ),
    "moe-modelopt-nvfp4": replace(
        checkpoints.RECIPES["moe-modelopt-nvfp4"], writer=SharedGlobalScales
    ),
    "gpt-oss": replace(checkpoints.RECIPES["gpt-oss"], settings={"swiglu_limit": 7.0}),
    "moe-int8": _compressed("qwen3_moe", {"": "int8-channel"}),
    "nvfp4": _compressed("qwen2", {0: "nvfp4", 1: "nvfp4-weights"}),
    "moe-nvfp4": _compressed("qwen3_moe", {"": "nvfp4"}),
    "merged-on-disk-nvfp4": checkpoints.RECIPES["merged-on-disk-nvfp4"],
    "mxfp4": _compressed("qwen2", {"": "mxfp4"}),
    "shared-fp8": _compressed("qwen2_moe", {"": "fp8-channel"}),
    "mistral": Recipe("mistral"),
    "ministral3": Recipe("ministral3", settings={"rope_parameters": _SCALED_QUERIES}),
    "mixtral": Recipe("mixtral", settings={"num_local_experts": 8, "num_experts_per_tok": 4}),
}
_FIRST_RELEASES = dict.fromkeys(("fp8-weights", "nvfp4", "moe-nvfp4"), "0.5.23")
_FIRST_RELEASES |= dict.fromkeys(("merged-on-disk-nvfp4", "mxfp4"), "1.0.1")
OPTIONS = {
    "moe-int8": {"quantization": "w8a8_int8"},
    # It refuses PyTorch's attention by name, but falls back on it from this.
    "gpt-oss": {"attention_backend": "intel_amx", "disable_cuda_graph": True},
}
"""What SGLang needs to be told, to serve a checkpoint on the CPU."""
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


def skip_in_older_releases(name):
    first, installed = _FIRST_RELEASES.get(name, SGLANG.versions[0]), metadata.version("sglang")
    if installed in SGLANG.versions[: SGLANG.versions.index(first)]:
        pytest.skip(f"needs SGLang {first}")
