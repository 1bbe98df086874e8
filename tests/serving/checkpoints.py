"""Small seeded checkpoints, and what transformers makes of their dequantised weights in fp32."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.serving.formats import (
    GROUP,
    SCHEMES,
    Awq,
    CompressedTensors,
    FineGrainedFp8,
    Fp8,
    GptOss,
    Gptq,
    ModelOpt,
    Stored,
)

VOCABULARY = 1024
WRONG_ROW = 1.0
"""Rounding does less than this to any token's logprobs, and another token's row does far more."""
_SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
_SHORT_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256} | {
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
_MODELS = {
    "llama": {"head_dim": 128},
    "qwen2": {},
    "phi3": {"pad_token_id": 2, "original_max_position_embeddings": 512},
    "gemma3_text": {"head_dim": 128, "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "head_dim": 128},
    "qwen2_moe": _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 768},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 4, "head_dim": 64}
    | {"hidden_size": 640, "intermediate_size": 352, "rope_parameters": _SHORT_YARN},
    "deepseek_v2": _EXPERTS
    | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 4, "q_lora_rank": 256, "n_group": 1, "topk_group": 1},
}


@dataclass(frozen=True)
class Recipe:
    model: str
    writer: type | None = None
    schemes: dict[str, str] = field(default_factory=dict)
    """For each pattern of layers' names, one of `formats.SCHEMES`. Others are not quantised."""
    dtype: torch.dtype = torch.bfloat16
    settings: dict = field(default_factory=dict)

    @property
    def is_fp16(self):
        return self.dtype is torch.float16

    @property
    def rounding_error(self):
        """The most that rounding the activations does to a token's logprobs, on average."""
        if any(SCHEMES[scheme][1] and scheme != "nvfp4" for scheme in self.schemes.values()):
            return 0.12
        return 0.003 if self.is_fp16 else 0.02

    def scheme_of(self, layer):
        matches = (name for pattern, name in self.schemes.items() if re.match(pattern, layer))
        return next(matches, None)


def _in(place):
    return rf".*layers\.{place}.*_proj$"


_ALL = _in("")
_FP16 = torch.float16
RECIPES = {
    "llama": Recipe("llama"),
    "qwen2-fp16": Recipe("qwen2", dtype=_FP16),
    "qwen2-awq": Recipe("qwen2", Awq, {_ALL: "w4a16-zeros"}, _FP16),
    "llama-gptq": Recipe("llama", Gptq, {_ALL: "w4a16"}, _FP16),
    "llama-w4a16": Recipe(
        "llama",
        CompressedTensors,
        {_in("0"): "w4a16", _in("1"): "w4a16-zeros"},
        settings={"num_hidden_layers": 3},
    ),
    "qwen2-fp8": Recipe(
        "qwen2",
        CompressedTensors,
        {
            _in("0.self_attn"): "fp8-static",
            _in("0.mlp"): "fp8-block",
            _in("1.self_attn"): "fp8-channel",
            _in("1.mlp"): "fp8-tensor",
        },
    ),
    **{
        f"llama-{scheme}": Recipe("llama", Fp8, {_ALL: scheme})
        for scheme in ("fp8-static", "fp8-tensor")
    },
    "llama-fp8-block": Recipe("llama", FineGrainedFp8, {_ALL: "fp8-block"}),
    "biases": Recipe(
        "llama",
        CompressedTensors,
        {_in("0"): "w4a16-32", _in("1"): "w4a16-channel", _in("2"): "fp8-channel"},
        settings={"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 4},
    ),
    "merged-on-disk": Recipe("phi3", Fp8, {_ALL: "fp8-static"}),
    "merged-on-disk-awq": Recipe("phi3", Awq, {_ALL: "w4a16-zeros"}),
    "head-w4a16": Recipe("llama", CompressedTensors, {".*lm_head": "w4a16"}),
    "head-fp8": Recipe("llama", CompressedTensors, {".*lm_head": "fp8-channel"}),
    "odd-sizes": Recipe(
        "llama",
        CompressedTensors,
        {_in("0"): "w4a16-32", _in("1"): "fp8-channel"},
        settings={"intermediate_size": 704, "vocab_size": 1031, "num_hidden_layers": 3},
    ),
    "fp4": Recipe(
        "qwen2",
        CompressedTensors,
        {_in("0"): "nvfp4", _in("1.self_attn"): "mxfp4", _in("1.mlp"): "nvfp4-weights"},
    ),
    "8-bit": Recipe(
        "qwen2",
        CompressedTensors,
        {
            _in("0.self_attn"): "int8-static",
            _in("0.mlp"): "int8-channel",
            _in("1.self_attn"): "fp8-weights",
            _in("1.mlp"): "w4a8",
            _in("2.self_attn"): "w8a16-zeros",
            _in("2.mlp"): "w8a16",
        },
        settings={"num_hidden_layers": 3},
    ),
    "llama-gptq-8": Recipe("llama", Gptq, {_ALL: "w8a16"}, _FP16),
    "merged-on-disk-nvfp4": Recipe("phi3", ModelOpt, {_ALL: "nvfp4-weights"}),
    **{
        f"modelopt-{scheme}": Recipe("llama", ModelOpt, {_ALL: scheme})
        for scheme in ("nvfp4", "fp8-static", "fp8-channel")
    },
    "reordered": Recipe("llama", CompressedTensors, {_ALL: "w4a16-reordered"}),
    "moe": Recipe("qwen3_moe"),
    "moe-w4a16": Recipe("qwen3_moe", CompressedTensors, {_in("1"): "w4a16"}),
    "moe-w4a16-zeros": Recipe("qwen3_moe", CompressedTensors, {_ALL: "w4a16-zeros"}),
    "moe-odd-sizes": Recipe(
        "qwen3_moe",
        CompressedTensors,
        {_in("0"): "w4a16-32", _in("1"): "fp8-channel"},
        settings={"moe_intermediate_size": 192, "num_experts": 7, "num_hidden_layers": 3},
    ),
    "moe-awq": Recipe("qwen3_moe", Awq, {_ALL: "w4a16-zeros"}, _FP16),
    "moe-gptq": Recipe("qwen3_moe", Gptq, {_ALL: "w4a16"}, _FP16),
    **{
        f"moe-{scheme}": Recipe("qwen3_moe", Fp8, {_ALL: scheme})
        for scheme in ("fp8-static", "fp8-tensor")
    },
    "moe-fp8-block": Recipe("qwen3_moe", FineGrainedFp8, {_ALL: "fp8-block"}),
    "moe-fp4": Recipe(
        "qwen3_moe",
        CompressedTensors,
        {_in("0"): "nvfp4", _in("1"): "mxfp4"},
        settings={"moe_intermediate_size": 384},
    ),
    "moe-8-bit": Recipe(
        "qwen3_moe",
        CompressedTensors,
        {_in("0"): "int8-channel", _in("1"): "w4a8", _in("2"): "w8a16"},
        settings={"moe_intermediate_size": 512, "num_hidden_layers": 3},
    ),
    **{
        f"moe-modelopt-{scheme}": Recipe(
            "qwen3_moe", ModelOpt, {_ALL: scheme}, settings={"moe_intermediate_size": 512}
        )
        for scheme in ("nvfp4", "fp8-static")
    },
    "moe-reordered": Recipe("qwen3_moe", CompressedTensors, {_ALL: "w4a16-reordered"}),
    "moe-gptq-reordered": Recipe("qwen3_moe", Gptq, {_ALL: "w4a16-reordered"}, _FP16),
    "gpt-oss": Recipe("gpt_oss", GptOss, {r".*experts.*_proj$": "mxfp4"}),
    "shared": Recipe("qwen2_moe"),
    "shared-fp8": Recipe(
        "qwen2_moe", CompressedTensors, {_in("0"): "fp8-block", _in("1"): "fp8-channel"}
    ),
}


@dataclass(frozen=True)
class Checkpoint:
    recipe: Recipe
    folder: Path
    dequantised: Path

    def reference(self, sequences):
        """For each sequence, the logprobs of what follows each token: [length, vocabulary]."""
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.dequantised, dtype=torch.float32, attn_implementation="eager"
        )
        with torch.no_grad():
            return [model(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in sequences]


def write(recipe, root):
    checkpoint = Checkpoint(recipe, root / "checkpoint", root / "dequantised")
    settings = _SIZES | _MODELS.get(recipe.model, {}) | recipe.settings
    config = transformers.AutoConfig.for_model(recipe.model, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(checkpoint.dequantised)

    torch.manual_seed(0)
    stored, dequantised, plain = {}, {}, []
    for name, blank in sorted(load_file(checkpoint.dequantised / "model.safetensors").items()):
        values = _random(name, blank, config.tie_word_embeddings).to(recipe.dtype)
        layer, _, part = name.rpartition(".")
        written = Stored({part: values}, values.float())
        if values.ndim == 3 and (scheme := recipe.scheme_of(name)):
            written = recipe.writer.store_stack(values, scheme, part)
        elif part == "weight" and values.ndim == 2 and (scheme := recipe.scheme_of(layer)):
            written = recipe.writer.store(values, scheme)
        elif part == "weight" and values.ndim == 2 and "embed" not in layer:
            plain.append(layer)
        stored |= {f"{layer}.{key}": value.contiguous() for key, value in written.tensors.items()}
        dequantised[name] = written.dequantised.contiguous()

    config = json.loads((checkpoint.dequantised / "config.json").read_text())
    config["dtype"] = str(recipe.dtype).removeprefix("torch.")
    if recipe.writer:
        config["quantization_config"] = recipe.writer.config(recipe.schemes, plain)
    checkpoint.folder.mkdir()
    (checkpoint.folder / "config.json").write_text(json.dumps(config))
    for tensors, folder in ((stored, checkpoint.folder), (dequantised, checkpoint.dequantised)):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return checkpoint


def _random(name, blank, is_tied):
    """Every layer weighs on the output, and no two scales agree, so a misplaced one shows."""
    values = torch.randn(blank.shape)
    if "norm" in name:
        return blank + values / 8
    if name.endswith("bias") or ("embed" in name and not is_tied):
        return values / 2
    if name.endswith("sinks"):  # Our attention on the CPU has none.
        return blank - 30
    if blank.ndim == 3:  # Gate and up are large enough to meet gpt-oss's clamps.
        size = 4 if "gate_up" in name else 1 / 32
        return torch.stack([size * _random("", matrix.T, is_tied).T for matrix in blank])
    n, k = blank.shape
    if name.endswith(("mlp.gate.weight", "mlp.router.weight")):
        # The last expert chosen weighs little, so it hardly matters where rounding picks another.
        return 2 * values / k**0.5
    if re.search(r"experts\.\d+\.down_proj", name):
        values /= 2
    for rows, columns in ((n, k), (1, k), (GROUP, GROUP)):
        spread = 2 ** (torch.rand(-(-n // rows), -(-k // columns)) - 0.6)
        values *= spread.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
    return values / k**0.5
