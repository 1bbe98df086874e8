"""What only a step of the model itself can tell, and models from the Hub."""

import json

import pytest

from gemmtune_server.workloads import Integration, Options, WorkloadError, read_workloads

pytest.importorskip("torch")
pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 1000,
    "pad_token_id": 0,
}
LLAMA = SIZES | {"model_type": "llama"}
MAMBA = SIZES | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-",
    "mamba_num_heads": 16,
    "mamba_head_dim": 64,
    "ssm_state_size": 32,
    "n_groups": 2,
}


def step(workload):
    return {each.name: (each.count, str(each.one_token)) for each in workload.models[0].layers}


def test_state_space_layers_are_split_as_heads_are(read):
    assert step(read(json.dumps(MAMBA)))["mixer.in_proj"] == (1, "1x2192x512 bf16")
    found = step(read(json.dumps(MAMBA), tensor_parallel=4))
    assert found["mixer.in_proj"][1].startswith(f"1x{(2048 + 16) // 4 + 2 * 32}x512")
    assert found["mixer.out_proj"] == (1, "1x512x256 bf16")


@pytest.mark.parametrize(
    ("model_type", "divided", "whole"),
    [
        ("kimi_linear", "self_attn.forget_gate.f_b_proj", "self_attn.forget_gate.f_a_proj"),
        ("minimax", "self_attn.output_gate", "mlp.gate"),
        ("gemma4_text", "per_layer_model_projection", "per_layer_projection"),
        ("gemma3n_text", "laurel.linear_left", "altup.modality_router"),
    ],
)
def test_gates_of_linear_attention_and_inputs_of_each_layer_are_split(
    read, model_type, divided, whole
):
    config = json.dumps({"model_type": model_type})
    one, two = (read(config, m=(1,), tensor_parallel=ways) for ways in (1, 2))
    assert not two.skipped
    [alone, halved] = ({a.name: a.one_token for a in each.models[0].layers} for each in (one, two))
    assert (2 * halved[divided].n, halved[whole]) == (alone[divided].n, alone[whole])


def test_a_module_whose_split_is_not_known_is_skipped(read):
    workload = read(json.dumps(SIZES | {"model_type": "rwkv"}), tensor_parallel=2)
    assert "w, attention.receptance: it is not known how --tp divides it" in workload.skipped


def test_a_model_that_is_built_but_cannot_run_is_read_module_by_module(read):
    def omni(**text):
        thinker = {"text_config": SIZES | text}
        return read(json.dumps({"model_type": "qwen2_5_omni", "thinker_config": thinker}))

    runs = omni(rope_parameters={"rope_type": "default", "mrope_section": [8, 12, 12]})
    fails = omni()  # The default sections are those of wider heads.
    assert step(fails) == step(runs)
    assert step(runs)["self_attn.qkv_proj"] == (2, "1x768x512 bf16 bias=1")
    assert [any("run once" in note for note in each.notes) for each in (runs, fails)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("change", "activation"),
    [
        ({"model_type": "mixtral"}, "gated_silu"),
        ({"model_type": "mixtral", "hidden_act": "gelu_pytorch_tanh"}, "gated_gelu"),
        ({"model_type": "mixtral", "hidden_act": "relu"}, "none"),
        ({"model_type": "gpt_oss"}, "clamped_swiglu"),
    ],
)
def test_experts_have_the_gate_that_their_code_computes(read, change, activation):
    problems = read(json.dumps(SIZES | change)).problems
    assert {each.activation for each in problems if each.a_striding == "indexed"} == {activation}


def test_the_architecture_decides_whether_there_is_a_head(read):
    assert "lm_head" in step(read(json.dumps(LLAMA)))
    assert "lm_head" not in step(read(json.dumps(LLAMA | {"architectures": ["LlamaModel"]})))
    with pytest.raises(WorkloadError, match="'t5' is an encoder-decoder model"):
        read(json.dumps({"model_type": "t5"}))


def test_a_server_is_given_prefill_chunks_and_keeps_what_it_must(read):
    config = json.dumps(LLAMA | {"tie_word_embeddings": True})
    in_vllm, in_sglang = (
        read(config, integration=Integration(name)) for name in ("vllm", "sglang")
    )
    assert max(problem.m for problem in in_vllm.problems) == 8192
    assert any("vLLM keeps lm_head" in note for note in in_vllm.notes)
    assert step(in_sglang) == step(in_vllm)
    assert step(in_vllm)["mlp.gate_up_proj"][1].endswith("gate_up=concatenated")


def test_sglang_is_listed_only_for_the_models_that_its_plug_in_knows(read):
    with pytest.raises(WorkloadError, match="SGLang keeps every layer of 'olmo2'"):
        read(json.dumps(LLAMA | {"model_type": "olmo2"}), integration=Integration.SGLANG)


def test_a_hub_id_is_fetched_with_its_quantisation_and_a_mistyped_path_is_not(
    tmp_path, monkeypatch
):
    snapshot = tmp_path / "models--owner--tiny" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    files = {"config.json": LLAMA, "quantize_config.json": {"bits": 4, "group_size": 32}}

    def download(repository, name, revision=None):
        if repository != "owner/tiny":
            raise OSError("no such repository")
        if name not in files:
            raise hub.errors.EntryNotFoundError(name)
        (snapshot / name).write_text(json.dumps(files[name]))
        return str(snapshot / name)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    workload = read_workloads(["owner/tiny"], Options())
    assert workload.models[0].name == "owner/tiny"
    assert step(workload)["mlp.down_proj"] == (2, "1x512x1024 w4a16 group_size=32")
    with pytest.raises(WorkloadError, match="the Hub says: no such repository"):
        read_workloads(["owner/other"], Options())
    for path in ("lists/shapes.csv", "models--owner--tiny/missing", "./owner/tiny"):
        with pytest.raises(WorkloadError, match="neither MxNxK"):
            read_workloads([path], Options())


@pytest.mark.parametrize(("function", "count"), [("gelu_pytorch_tanh", 1), ("gelu", 0)])
def test_only_the_tanh_form_of_gelu_is_a_gate(read, function, count):
    config = json.dumps(SIZES | {"model_type": "gemma2", "hidden_activation": function})
    own, in_vllm = (
        read(config, m=(1,), integration=each).problems for each in (None, Integration.VLLM)
    )
    # The default lists gate and up interleaved, and also as vLLM has them.
    assert [each.activation for each in own if each.gated] == ["gated_gelu"] * 2 * count
    assert [each.activation for each in in_vllm if each.gated] == ["gated_gelu"] * count


def test_an_architecture_that_transformers_lacks_is_pointed_out(read):
    own, foreign = (
        " ".join(read(json.dumps(LLAMA | {"architectures": [name]})).notes)
        for name in ("LlamaForCausalLM", "LlamaDrafter")
    )
    assert "lacks" not in own
    assert "lacks LlamaDrafter" in foreign and "layers of LlamaForCausalLM" in foreign


@pytest.mark.parametrize(
    ("model_type", "saved_as", "layer"),
    [
        ("kimi_linear", "model.layers.*.self_attn.f_a_proj", "self_attn.forget_gate.f_a_proj"),
        ("granitemoe", "re:.*input_linear", "block_sparse_moe.experts.gate_up_proj"),
        ("exaone", "transformer.h.*.attn.attention.[qkv]_proj", "self_attn.qkv_proj"),
        ("hy_v3", "mlp.shared_mlp.down_proj", "mlp.shared_experts.down_proj"),
    ],
)
def test_a_module_is_left_unquantised_under_its_name_in_the_checkpoint(
    read, model_type, saved_as, layer
):
    def plain(*names):
        settings = {"quant_method": "fp8", "ignored_layers": names}
        config = {"model_type": model_type, "quantization_config": settings}
        [model] = read(json.dumps(config), m=(1,)).models
        return {each.name for each in model.layers if each.one_token.dtype == "bf16"}

    assert plain(saved_as) - plain() == {layer}
