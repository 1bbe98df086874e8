import json
from collections import defaultdict

import pytest

from gemmtune_kernels.problem.buckets import bucket_m
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_server.workloads import Integration, Options, WorkloadError, read_workloads
from gemmtune_server.workloads.model.callers import has_kernel
from tests.kernels.checkpoints.writers import compressed

DENSE = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 1000,
    "torch_dtype": "bfloat16",
}
EXPERTS = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
}
LATENT = DENSE | {
    "model_type": "deepseek_v3",
    "q_lora_rank": 192,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 8,
    "n_group": 1,
    "topk_group": 1,
}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64}


@pytest.fixture(autouse=True, params=["traced", "looked up"])
def with_and_without_transformers(request):
    if request.param == "traced":
        pytest.importorskip("torch"), pytest.importorskip("transformers")
    else:
        request.getfixturevalue("without_transformers")


@pytest.fixture
def layers(read):
    """Each layer's problems at three tokens, as text."""

    def layers(config, **options):
        found = defaultdict(list)
        for problem, names in read(json.dumps(config), m=(3,), **options).layers.items():
            for name in names:
                found[name].append(str(problem))
        return {name: " & ".join(problems) for name, problems in found.items()}

    return layers


def test_projections_are_fused_as_servers_fuse_them(layers):
    assert layers(DENSE) == {
        "self_attn.qkv_proj": "3x768x512 bf16",
        "self_attn.o_proj": "3x512x512 bf16",
        "mlp.gate_up_proj": "3x3072x512 bf16 activation=gated_silu",
        "mlp.gate_up_proj in vLLM": "3x3072x512 bf16 activation=gated_silu gate_up=concatenated",
        "mlp.down_proj": "3x512x1536 bf16",
        "lm_head": "3x1000x512 bf16",
    }


def test_the_keys_that_vllm_launches_are_listed_where_they_differ(layers):
    def in_vllm(config, **options):
        found = layers(config, **options).items()
        return {name.split()[0]: keys for name, keys in found if name.endswith(" in vLLM")}

    gate = "activation=gated_silu gate_up=concatenated"
    static = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    assert in_vllm(DENSE | static) == {
        "self_attn.qkv_proj": "3x768x512 fp8 scaling=channel",
        "mlp.gate_up_proj": f"3x3072x512 fp8 scaling=channel {gate}",
    }
    assert in_vllm(EXPERTS, dtype="fp8") == {
        "mlp.experts.gate_up_proj": f"12x512x512 fp8 groups=16 a_striding=indexed {gate}"
    }
    assert not in_vllm(EXPERTS | {"quantization_config": AWQ})
    assert not in_vllm(EXPERTS | static, fuse_projections=False)
    assert not in_vllm(EXPERTS | static, fuse_activations=False)


def test_a_model_says_how_often_a_step_runs_each_layer(read):
    [model] = read(json.dumps(LATENT | {"num_hidden_layers": 5})).models
    layers = {layer.name: layer for layer in model.layers}
    names = ("self_attn.o_proj", "mlp.down_proj", "mlp.experts.down_proj", "lm_head")
    assert [layers[name].count for name in names] == [5, 1, 4, 1]
    assert layers["mlp.experts.down_proj"].problem(3) == Problem(6, 512, 128, groups=8)


def test_fusing_can_be_switched_off(layers):
    assert layers(DENSE, fuse_activations=False)["mlp.gate_up_proj"] == "3x3072x512 bf16"
    apart = layers(DENSE, fuse_projections=False)
    assert (apart["self_attn.k_proj"], apart["mlp.up_proj"]) == (
        "3x128x512 bf16",
        "3x1536x512 bf16",
    )


def test_tensor_parallelism_repeats_scarce_kv_heads_and_pads_the_vocabulary(layers):
    assert layers(DENSE, tensor_parallel=4) == {
        "self_attn.qkv_proj": "3x256x512 bf16",
        "lm_head": "3x256x512 bf16",
        "self_attn.o_proj": "3x512x128 bf16",
        "mlp.gate_up_proj": "3x768x512 bf16 activation=gated_silu",
        "mlp.gate_up_proj in vLLM": "3x768x512 bf16 activation=gated_silu gate_up=concatenated",
        "mlp.down_proj": "3x512x384 bf16",
    }


@pytest.mark.parametrize(
    ("tp", "ep", "groups", "width"),
    [(1, 1, 16, 256), (4, 1, 16, 64), (4, 4, 4, 256), (4, 2, 8, 128)],
)
def test_experts_are_split_or_shared_out(layers, tp, ep, groups, width):
    found = layers(EXPERTS, tensor_parallel=tp, expert_parallel=ep)
    gate_up = Problem(
        12, 2 * width, 512, groups=groups, a_striding="indexed", activation="gated_silu"
    )
    assert found["mlp.experts.gate_up_proj"] == str(gate_up)
    assert found["mlp.experts.down_proj"] == str(Problem(12, 512, width, groups=groups))
    assert found["mlp.gate"] == "3x16x512 bf16"
    assert "mlp.down_proj" not in found


def test_latent_attention_keeps_its_low_rank_projections_whole(layers):
    found = layers(LATENT, tensor_parallel=2)
    assert found["self_attn.qkv_a_proj"] == "3x336x512 bf16"
    assert found["self_attn.q_b_proj"] == "3x192x192 bf16"
    assert found["self_attn.kv_b_proj"] == "3x288x128 bf16"
    assert found["self_attn.o_proj"] == "3x512x160 bf16"
    assert found["mlp.down_proj"] == "3x512x768 bf16"
    assert found["mlp.shared_experts.down_proj"] == "3x512x128 bf16"
    assert layers(LATENT | {"q_lora_rank": None})["self_attn.q_proj"] == "3x384x512 bf16"


def test_sparse_and_linear_attention(layers):
    sparse = {"model_type": "deepseek_v32", "index_n_heads": 4, "index_head_dim": 24}
    found = layers(LATENT | sparse, tensor_parallel=2)
    assert found["self_attn.indexer.wq_b"] == "3x96x192 bf16"
    hybrid = {
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "head_dim": 64,
    }
    found = layers(EXPERTS | hybrid)
    assert found["linear_attn.in_proj_qkvz"] == "3x320x512 bf16"
    assert found["self_attn.qkv_proj"] == "3x1280x512 bf16"  # Each query comes with a gate.


def test_an_unknown_type_is_refused_by_name_and_its_code_is_not_run(read, tmp_path):
    (tmp_path / "own.py").write_text("open('ran', 'w')")
    own_code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    with pytest.raises(WorkloadError, match="model type 'novel'"):
        read(json.dumps(DENSE | own_code | {"model_type": "novel"}))
    assert read(json.dumps(DENSE | own_code)).problems == read(json.dumps(DENSE)).problems
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model_type", "architecture", "has_head"),
    [
        ("mistral", "MistralModel", False),
        ("llama", "LlamaForSequenceClassification", False),
        ("llama", "LlamaDrafter", True),
        ("llama", "LlamaBidirectionalModel", False),
        ("xlm-roberta", "XLMRobertaModel", False),
        ("xlm-roberta", "XLMRobertaForMaskedLM", True),
        ("gpt2", "GPT2LMHeadModel", True),
        ("gpt2", "GPT2DoubleHeadsModel", True),
        ("chatglm", "ChatGLMModel", True),
    ],
)
def test_only_a_model_that_predicts_tokens_has_a_head(read, model_type, architecture, has_head):
    own = {"model_type": model_type, "architectures": [architecture], "padded_vocab_size": 1000}
    problems = read(json.dumps(DENSE | own), m=(1,)).problems
    assert any(problem.n == 1000 for problem in problems) == has_head


@pytest.mark.parametrize(
    ("wrapper", "text_model", "has_head"),
    [
        ("LlavaForConditionalGeneration", "LlamaModel", True),
        ("VisionLMHeadModel", "LlamaModel", True),
        ("InternVLChatModel", "LlamaForCausalLM", True),
        ("InternVLChatModel", None, True),
        ("VisionEmbeddingModel", "LlamaModel", False),
        ("LlavaForSequenceClassification", None, False),
    ],
)
def test_a_multimodal_model_has_a_head_if_either_part_does(read, wrapper, text_model, has_head):
    text = DENSE | {"architectures": text_model and [text_model]}
    config = {"architectures": [wrapper], "text_config": text}
    assert (Problem(1, 1000, 512) in read(json.dumps(config), m=(1,)).problems) == has_head


def test_gpt2_names_and_multi_query(layers):
    config = {"model_type": "gpt2", "n_embd": 128, "n_head": 4, "n_layer": 1, "n_inner": None}
    assert "3x512x128 bf16 bias=1 activation=gelu" in layers(config).values()
    assert "3x192x128 bf16 bias=1" in layers(config | {"model_type": "gpt_bigcode"}).values()


def test_a_null_takes_the_default_and_a_number_may_be_text(layers):
    loose = {"hidden_act": None, "hidden_size": "512", "intermediate_size": 1536.0}
    assert layers(DENSE | loose) == layers(DENSE)


def test_a_nested_config_takes_its_types_defaults_and_says_so(read):
    text = {"model_type": "gemma3_text", "hidden_size": 640, "intermediate_size": 1280}
    config = {"model_type": "gemma3", "text_config": text, "torch_dtype": "float16"}
    workload = read(json.dumps(config), m=(1,))
    assert workload.problems[0] == Problem(1, (8 + 4 + 4) * 256, 640, "fp16")
    assert Problem(1, 2560, 640, "fp16", activation="gated_gelu") in workload.problems
    assert any("head_dim = 256" in note for note in workload.notes)


def test_layers_may_differ(layers):
    blocks = [
        {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 2.0}},
        {"attention": {"no_op": True}, "ffn": {"ffn_mult": 0.5}},
    ]
    sizes = {"intermediate_size": None, "num_key_value_heads": None, "block_configs": blocks}
    found = layers(DENSE | {"model_type": "nemotron-nas"} | sizes)
    assert found["self_attn.qkv_proj"] == "3x640x512 bf16"
    assert found["mlp.down_proj"] == "3x512x768 bf16 & 3x512x256 bf16"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (AWQ, "w4a16 group_size=64"),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, "w4a16 group_size=1536"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8 scaling=tensor"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "fp8 scaling=channel"),
        ({"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": ["128"] * 2}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8 scaling=tensor"),
        ({"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}, "bf16"),
        (AWQ | {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "w4a16 group_size=64"),
        (compressed({"type": "float", "strategy": "tensor"}), "fp8 a_dtype=bf16 scaling=tensor"),
        ({"quant_method": "fbgemm_fp8"}, "fp8 scaling=channel"),
        (compressed({"num_bits": 4, "strategy": "group", "group_size": 128}), "w4a16"),
        (compressed({"type": "float", "strategy": "channel"}), "fp8 a_dtype=bf16 scaling=channel"),
        (
            compressed({"type": "float", "strategy": "channel"}, {"type": "float"}),
            "fp8 scaling=channel",
        ),
    ],
)
def test_quantised_layers_but_not_the_head(layers, settings, expected):
    found = layers(DENSE | {"quantization_config": settings})
    assert found["mlp.down_proj"] == f"3x512x1536 {expected}"
    assert found["lm_head"] == "3x1000x512 bf16"


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["down_proj"], "bf16"),
        (["model.layers.*.mlp"], "bf16"),
        (["re:.*\\.mlp\\.down.*"], "bf16"),
        (["language_model.model.layers.1.mlp.down_proj"], "w4a16 group_size=64 & 3x512x1536 bf16"),
        (["gate", "down", "visual.blocks.0.mlp.down_proj", "layers.10"], "w4a16 group_size=64"),
    ],
)
def test_modules_left_unquantised(layers, patterns, expected):
    found = layers(DENSE | {"quantization_config": AWQ | {"modules_to_not_convert": patterns}})
    assert found["mlp.down_proj"] == f"3x512x1536 {expected}"


@pytest.mark.parametrize(
    ("model_type", "head"),
    [("gpt_neox", "embed_out"), ("internlm2", "output"), ("chatglm", "transformer.output_layer")],
)
def test_a_head_is_left_unquantised_under_its_own_name(layers, model_type, head):
    settings = compressed({"type": "float", "strategy": "channel"}, ignore=[head])
    config = {"model_type": model_type, "padded_vocab_size": 1000, "quantization_config": settings}
    assert layers(DENSE | config)["lm_head"] == "3x1000x512 bf16"


def test_a_last_group_may_be_short_and_a_group_that_is_cut_becomes_smaller_ones(layers):
    def down(width, **options):
        config = DENSE | {"quantization_config": AWQ, "intermediate_size": width}
        return layers(config, **options).get("mlp.down_proj")

    assert down(1568) == "3x512x1568 w4a16 group_size=64"
    assert down(1600, tensor_parallel=2) == "3x512x800 w4a16 group_size=32"
    assert down(1568, tensor_parallel=2) is None
    assert down(1600, tensor_parallel=2, integration=Integration.VLLM) is None


def test_each_rank_pads_its_fp8_blocks_and_a_step_waits_for_the_widest(read):
    config = DENSE | {"quantization_config": BLOCKS, "intermediate_size": 640}
    workload = read(json.dumps(config), m=(1,), tensor_parallel=8)
    depths = {each.k for each, names in workload.layers.items() if "mlp.down_proj" in names}
    assert depths == {128, 256}
    assert {each.name: each.one_token.k for each in workload.models[0].layers}[
        "mlp.down_proj"
    ] == 256


def test_without_fp8_units_the_tokens_stay_in_16_bits(layers):
    config = DENSE | {"quantization_config": {"quant_method": "fp8"}}
    for card, expected in {
        "a100": "a_dtype=bf16 scaling=tensor",
        "h100": "scaling=channel",
    }.items():
        assert (
            layers(config, device=CATALOGUE[card])["mlp.down_proj"] == f"3x512x1536 fp8 {expected}"
        )


def test_the_experts_of_an_fp16_model_write_fp32(layers):
    found = layers(EXPERTS, dtype="fp16")
    assert found["mlp.experts.down_proj"] == "12x512x256 fp16 out_dtype=fp32 groups=16"
    assert "out_dtype" not in found["mlp.experts.gate_up_proj"]


def test_a_packing_that_cannot_be_loaded_is_refused_and_an_unknown_setting_noted(read):
    with pytest.raises(WorkloadError, match="version = 'gemv'"):
        read(json.dumps(DENSE | {"quantization_config": AWQ | {"version": "gemv"}}))
    workload = read(json.dumps(DENSE | {"quantization_config": AWQ | {"twist": 1}}))
    assert any("twist = 1" in note for note in workload.notes)


@pytest.mark.parametrize(
    ("blocks", "dtypes"),
    [
        ({"block_name_to_quantize": "model.layers"}, ["w4a16"]),
        ({"block_name_to_quantize": "model"}, ["w4a16"]),
        ({"block_name_to_quantize": "visual.blocks,model.language_model.layers"}, ["w4a16"]),
        ({"block_name_to_quantize": "model.layers.1"}, ["bf16", "w4a16"]),
        ({"to_quant_block_names": [["model.layers.0"]]}, ["w4a16", "bf16"]),
        ({"block_name_to_quantize": ["model.visual.blocks"]}, ["bf16"]),
    ],
)
def test_only_the_named_blocks_are_quantised(layers, blocks, dtypes):
    settings = {"quant_method": "auto-round", "extra_config": {"lm_head": {"bits": 8}}} | blocks
    found = layers(DENSE | {"quantization_config": settings})
    assert found["mlp.down_proj"] == " & ".join(f"3x512x1536 {dtype}" for dtype in dtypes)
    assert found["lm_head"] == "3x1000x512 w8a16"


def test_blocks_that_a_models_own_code_names_are_taken_to_be_all(read):
    settings = {"quant_method": "auto-round", "block_name_to_quantize": "llm.model.layers"}
    workload = read(json.dumps(DENSE | {"quantization_config": settings}), m=(1,))
    assert Problem(1, 512, 1536, dtype="w4a16") in workload.problems
    assert any("llm.model.layers" in note for note in workload.notes)


def test_layers_may_have_settings_of_their_own(layers):
    own = {"model.layers.0.mlp.down_proj": {"bits": 16}, ".*\\.1\\..*o_proj": {"group_size": 32}}
    settings = {"quant_method": "auto-round", "bits": 4, "extra_config": own}
    found = layers(DENSE | {"quantization_config": settings})
    assert found["mlp.down_proj"] == "3x512x1536 bf16 & 3x512x1536 w4a16"
    assert found["self_attn.o_proj"] == "3x512x512 w4a16 & 3x512x512 w4a16 group_size=32"

    own = {"model.layers.1.mlp.down_proj": {"quant_algo": "FP8"}}
    settings = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": own,
    }
    found = layers(DENSE | {"quantization_config": settings})
    assert found["mlp.down_proj"] == "3x512x1536 bf16 & 3x512x1536 fp8 scaling=tensor"


@pytest.mark.parametrize(
    "change",
    [
        {"quantization_config": BLOCKS, "expert_dtype": "fp4"},
        {"quantization_config": BLOCKS | {"store_dtype": "mxfp4"}},
    ],
)
def test_experts_may_have_a_format_of_their_own(read, change):
    workload = read(json.dumps(LATENT | change), m=(1,))
    assert {problem.dtype for problem in workload.problems if problem.groups} == {"mxfp4"}
    assert Problem(1, 512, 256, "fp8") in workload.problems  # The shared experts' down.


def test_modules_that_are_stored_differently_do_not_fuse(layers):
    found = layers(DENSE | {"quantization_config": AWQ | {"dynamic": {"-:.*k_proj": {}}}})
    assert found["self_attn.k_proj"] == "3x128x512 bf16"
    assert found["self_attn.v_proj"] == "3x128x512 w4a16 group_size=64"


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes fp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "blocks of [64, 64]"),
        (compressed({"type": "int"}, {"symmetric": False}, ignore=["lm_head"]), "asymmetric int8"),
    ],
)
def test_a_format_that_we_lack_is_named_and_never_swapped(read, settings, name):
    workload = read(json.dumps(DENSE | {"quantization_config": settings}), m=(1,))
    assert workload.problems == [Problem(1, 1000, 512)]
    assert len(workload.skipped) == 4 and all(name in line for line in workload.skipped)


def test_the_dtype_option_sets_the_activations_or_quantises(layers):
    found = layers(DENSE | {"quantization_config": AWQ}, dtype="fp16")
    assert found["self_attn.o_proj"] == "3x512x512 w4a16 a_dtype=fp16 group_size=64"
    found = layers(EXPERTS, dtype="fp8")
    assert (found["self_attn.o_proj"], found["mlp.gate"]) == ("3x512x512 fp8", "3x16x512 bf16")
    for size, expected in {32: 32, -1: 1536}.items():
        found = layers(DENSE, dtype="w4a16", group_size=size)
        assert found["mlp.down_proj"] == f"3x512x1536 w4a16 group_size={expected}"


def test_a_folder_may_keep_its_quantisation_in_a_file_of_its_own(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    problems = read_workloads([str(tmp_path)], Options(m=(1,))).problems
    assert Problem(1, 512, 1536, "w4a16", group_size=32) in problems


def test_the_ladder_serves_every_batch_up_to_its_top(read):
    def token_counts(n, **options):
        return {p.m for p in read(json.dumps(DENSE), **options).problems if p.n == n}

    assert token_counts(768) == {bucket_m(m) for m in range(1, 513)}
    assert max(token_counts(768, max_tokens=3000)) == 3000
    assert max(token_counts(1000, max_tokens=3000)) == 512  # The head sees no prompts.


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"hidden_act": "silu."}, {}, "no known activation"),
        ({"hidden_size": -512}, {}, "hidden_size must be a whole number"),
        ({"intermediate_size": 0}, {}, "intermediate_size must be positive"),
        ({"num_hidden_layers": 10**6}, {}, "limit"),
        ({"torch_dtype": "int8"}, {}, "'int8'"),
        ({"is_encoder_decoder": True, "architectures": ["LlamaModel"]}, {}, "encoder-decoder"),
        ({}, {"tensor_parallel": 3}, "heads of self_attn.q_proj \\(8\\) 3 ways"),
        (EXPERTS, {"expert_parallel": 5}, "--ep cannot split"),
    ],
)
def test_a_size_is_never_guessed(read, change, options, cause):
    with pytest.raises(WorkloadError, match=cause):
        read(json.dumps(DENSE | change), **options)


@pytest.mark.parametrize("dtype", ["float32", "tf32"])
@pytest.mark.parametrize("config", [DENSE, DENSE | {"model_type": "gpt_neox"}, LATENT])
def test_a_32_bit_model_lists_only_what_can_run(read, config, dtype):
    workload = read(json.dumps(config), m=(1,), dtype=dtype)
    assert {3072, 1536} & {problem.n for problem in workload.problems}  # Its MLP is there.
    assert all(has_kernel(CATALOGUE["h100"], problem) for problem in workload.problems)
    assert len(workload.skipped) == (2 if config is LATENT else 0)
    assert all("experts in 32 bits" in line for line in workload.skipped)


@pytest.mark.parametrize("dtype", [None, "fp8", "nvfp4", "mxfp4", "w4a16", "w8a16", "w4a8"])
def test_the_group_size_is_said_to_change_nothing_only_where_that_is_so(read, dtype):
    usual, given = (read(json.dumps(DENSE), dtype=dtype, group_size=each) for each in (None, 64))
    assert any("--group-size" in note for note in given.notes) == (given.problems == usual.problems)


def test_an_mlx_checkpoint_does_not_pass_for_16_bits(read):
    workload = read(json.dumps(DENSE | {"quantization": {"bits": 4, "group_size": 64}}))
    assert len(workload.skipped) == 4 and all("as mlx" in line for line in workload.skipped)
