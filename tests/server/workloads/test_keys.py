"""A model's problems are those that the client looks up when it runs the model's layers."""

import json
from dataclasses import replace
from functools import partial

import pytest

import gemmtune
from gemmtune_kernels.formats.gating import interleave_gate_up
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_server.workloads import Integration
from tests.client.tensors import frozen_client, random, torch, weights
from tests.kernels.checkpoints.writers import compressed

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 3, 128, 256, 4, 2
CONFIG = {
    "model_type": "qwen2_moe",
    "hidden_size": HIDDEN,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": WIDTH,
    "shared_expert_intermediate_size": WIDTH,
    "vocab_size": 50,
    "dtype": "float16",
}


def fp8(scaling, activations, input_scale=None):
    return partial(
        gemmtune.Fp8Weight.quantise,
        scaling=scaling,
        activations=activations,
        input_scale=input_scale,
    )


def in_reverse_order(matrix):
    order = torch.arange(matrix.shape[-1]).flip(0).expand(*matrix.shape[:-2], -1)
    return replace(gemmtune.Int4Weight.quantise(matrix), column_order=order.int().contiguous())


FP8 = {"quant_method": "fp8"}
BY_TOKEN = {"strategy": "token"}
FORMATS = {
    "fp16": ({}, lambda matrix: matrix),
    "w4a16": ({"quant_method": "awq", "bits": 4}, gemmtune.Int4Weight.quantise),
    "fp8 in blocks": (FP8 | {"weight_block_size": [128, 128]}, fp8("block", "dynamic")),
    "fp8 by tensor": (FP8, fp8("tensor", "dynamic")),
    "static fp8": (FP8 | {"activation_scheme": "static"}, fp8("tensor", "static", 0.5)),
    "fp8 weights alone": (compressed({"type": "float"}), fp8("tensor", "unquantised")),
    "nvfp4": (
        compressed({"num_bits": 4, "type": "float", "group_size": 16}),
        gemmtune.Nvfp4Weight.quantise,
    ),
    "w8a16": ({"quant_method": "gptq", "bits": 8}, gemmtune.W8A16Weight.quantise),
    "int8": (compressed({"strategy": "channel"}, BY_TOKEN), gemmtune.Int8Weight.quantise),
    "activation order": ({"quant_method": "gptq", "desc_act": True}, in_reverse_order),
    "mxfp4": (
        compressed({"num_bits": 4, "type": "float", "group_size": 32}),
        gemmtune.Mxfp4Weight.quantise,
    ),
    "w4a8": (
        compressed({"num_bits": 4, "group_size": 128}, BY_TOKEN | {"type": "float"}),
        gemmtune.W4A8Weight.quantise,
    ),
}
ONLY_BF16 = ("mxfp4", "w4a8")
RAGGED = ("fp8 by tensor", "static fp8", "fp8 weights alone", "int8")


@pytest.mark.parametrize(
    ("name", "width"), [*((name, WIDTH) for name in FORMATS), *((name, 136) for name in RAGGED)]
)
def test_the_importer_and_the_client_agree(read, gpu, name, width):
    settings, stored = FORMATS[name]
    client, dtype = frozen_client(), "bfloat16" if name in ONLY_BF16 else "float16"

    def half(*shape):
        return weights(*shape, dtype=getattr(torch, dtype))

    def gate_up(*stack):
        return interleave_gate_up(*(stored(half(*stack, width, HIDDEN)) for _ in "gu"))

    x = half(TOKENS, HIDDEN)
    client.linear(x, stored(half(3 * HIDDEN, HIDDEN)), half(3 * HIDDEN))
    client.linear(x, stored(half(HIDDEN, HIDDEN)))
    client.linear(x, half(EXPERTS, HIDDEN))
    choices = torch.tensor([[0, 1]] * TOKENS, dtype=torch.int32)
    down = stored(half(EXPERTS, HIDDEN, width))
    client.expert_feed_forward(x, gate_up(EXPERTS), down, choices, random(TOKENS, TOP_K))
    inner = client.linear(x, gate_up(), epilogue="gated_silu")
    client.linear(inner, stored(half(HIDDEN, width)))
    client.linear(x, half(1, HIDDEN))
    client.linear(x, half(50, HIDDEN))

    config = CONFIG | {"quantization_config": settings, "dtype": dtype}
    config |= {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    workload = read(json.dumps(config), m=(TOKENS,))
    listed = workload.layers.items()
    by_hand = [problem for problem, names in listed if not all("in vLLM" in n for n in names)]
    assert {launch.problem for launch in gpu.launches} == set(by_hand)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "sym": False},
        {"quant_method": "fbgemm_fp8"},
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        {"quant_method": "modelopt", "quant_algo": "MXFP4"},
    ],
)
def test_what_the_plug_in_leaves_is_not_listed_for_vllm(read, settings):
    config = json.dumps(CONFIG | {"quantization_config": settings, "dtype": "bfloat16"})
    workload = read(config, m=(TOKENS,), integration=Integration.VLLM)
    assert {problem.dtype for problem in workload.problems} == {"bf16"}
    assert not workload.skipped


@pytest.mark.parametrize(
    ("name", "cause"),
    [("activation order", "groups span them all"), ("mxfp4", "groups of 32"), ("w4a8", "groups")],
)
def test_columns_that_cannot_be_sharded_are_skipped_by_name(read, name, cause):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 16, "dtype": "bfloat16"}
    config = json.dumps(CONFIG | sizes | {"quantization_config": FORMATS[name][0]})
    skipped = read(config, m=(TOKENS,), tensor_parallel=16).skipped
    assert len(skipped) >= 2 and all(cause in line for line in skipped)


@pytest.fixture
def gpu(monkeypatch):
    from tests.client.fake_gpu import FakeGpu

    gpu = FakeGpu(monkeypatch)
    gpu.computes = False
    return gpu


def launched(gpu):
    return {launch.problem for launch in gpu.launches}


def named(workload, *names):
    return {problem for problem, own in workload.layers.items() if own.keys() & set(names)}


@pytest.mark.parametrize("card", ["h100", "a100"])
@pytest.mark.parametrize("name", ["w4a16", "fp8 in blocks", "fp8 by tensor", "w8a16", "int8"])
@pytest.mark.parametrize(("tp", "ep"), [(4, 1), (8, 1), (4, 4), (4, 2)])
def test_every_rank_launches_what_is_listed(read, gpu, name, card, tp, ep):
    """The ranks' shares cut through groups and blocks."""
    width, (settings, stored) = 768, FORMATS[name]
    gpu.device, client = CATALOGUE[card], gemmtune.Client(None, device=card)
    client.freeze()
    gate, down = (
        stored(weights(EXPERTS // ep, *shape, dtype=torch.float16))
        for shape in ((width, HIDDEN), (HIDDEN, width))
    )
    x = weights(TOKENS, HIDDEN, dtype=torch.float16)
    choices = torch.tensor([[0, 1]] * TOKENS, dtype=torch.int32)
    expert_map = torch.tensor([e if e < EXPERTS // ep else -1 for e in range(EXPERTS)]).int()
    share = width * ep // tp
    for span in [(start, start + share) for start in range(0, width, share)]:
        gate_up = interleave_gate_up(gate.shard(rows=span), gate.shard(rows=span))
        experts = client.prepare_experts(gate_up, down.shard(columns=span), expert_map=expert_map)
        experts(x, choices, random(TOKENS, TOP_K))

    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    config = CONFIG | heads | {"moe_intermediate_size": width, "quantization_config": settings}
    options = {"tensor_parallel": tp, "expert_parallel": ep, "device": gpu.device}
    workload = read(json.dumps(config), m=(TOKENS,), **options)
    assert launched(gpu) == named(workload, "mlp.experts.gate_up_proj", "mlp.experts.down_proj")


@pytest.mark.parametrize(
    ("model_type", "quantise"),
    [
        ("llama", None),
        ("phi3", "fp8"),
        ("qwen2_moe", None),
        ("qwen2_moe", "nvfp4"),
        ("gpt_oss", None),
        ("gpt2", None),
        ("mamba", "w4a16"),
    ],
)
def test_swap_linear_launches_what_is_listed_for_torch(read, gpu, model_type, quantise):
    transformers = pytest.importorskip("transformers")
    from gemmtune.torch import swap_linear

    sizes = CONFIG | {"intermediate_size": WIDTH, "pad_token_id": 0, "model_type": model_type}
    config = transformers.AutoConfig.for_model(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    # Mamba's own code reads the weight of dt_proj, and never calls it.
    skip = ["lm_head", "*.dt_proj", "*_gate"] if quantise else []
    swap_linear(model.eval(), frozen_client(), quantise=quantise, skip=skip)
    with torch.no_grad():
        model(torch.arange(TOKENS)[None], use_cache=False)

    options = {"integration": Integration.TORCH, "dtype": quantise}
    workload = read(config.to_json_string(), m=(TOKENS,), **options)
    assert launched(gpu) == {
        each for each in workload.problems if each.dtype == (quantise or "fp16")
    }
