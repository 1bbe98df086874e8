"""The models whose layers the SGLang plug-in takes, and for which `--for sglang` lists shapes.

Many of SGLang's models read a layer's weight, or pass by its method. These do neither, but for the
shortcuts that the plug-in closes.
"""

SGLANG_MODELS = {
    "gemma2.Gemma2ForCausalLM": "gemma2",
    "gemma3_causal.Gemma3ForCausalLM": "gemma3_text",
    "gpt_oss.GptOssForCausalLM": "gpt_oss",
    "llama.InternLM3ForCausalLM": "internlm3",
    "llama.LlamaForCausalLM": "llama",
    "llama.Phi3ForCausalLM": "phi3",
    "ministral3.Ministral3ForCausalLM": "ministral3",
    "mistral.MistralForCausalLM": "mistral",
    "mixtral.MixtralForCausalLM": "mixtral",
    "qwen2.Qwen2ForCausalLM": "qwen2",
    "qwen2_moe.Qwen2MoeForCausalLM": "qwen2_moe",
    "qwen3.Qwen3ForCausalLM": "qwen3",
    "qwen3_moe.Qwen3MoeForCausalLM": "qwen3_moe",
}
"""For each class in `sglang.srt.models`, the `model_type` in its checkpoints' config."""
