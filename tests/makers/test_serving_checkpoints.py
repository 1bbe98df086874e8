"""Given the same rounded weights, a format's makers save the files that tests/serving loads."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest

pytest.importorskip("compressed_tensors")

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import TokenizersBackend

from tests.serving.checkpoints import RECIPES, write
from tests.serving.formats import GROUP, round_to_nearest


def save_with_autoawq(original, folder):
    awq = pytest.importorskip("awq")
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.utils.module import get_named_linears, set_op_by_name

    maker = awq.AutoAWQForCausalLM.from_pretrained(original, device_map="cpu", use_cache=True)
    maker.quant_config = AwqConfig(w_bit=4, q_group_size=GROUP)
    for block in maker.get_model_layers(maker.model):
        for name, linear in get_named_linears(block).items():
            scales, zeros = round_in_place(linear, "w4a16-zeros")
            packed = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
            set_op_by_name(block, name, packed)
    maker.save_quantized(folder)


def save_with_gptqmodel(original, folder):
    gptqmodel = pytest.importorskip("gptqmodel")
    from gptqmodel.quantization.config import RTNConfig
    from gptqmodel.quantization.rtn import RTN

    def round_as_we_do(rounder, quantize=RTN.quantize):
        _, _, _, *rest = quantize(rounder)
        scales, zeros = round_in_place(rounder.module, "w4a16")
        return rounder.module.weight.data, scales, zeros, *rest

    words = Tokenizer(WordLevel({"<s>": 0, "</s>": 1}))  # It loads no model without a tokenizer.
    TokenizersBackend(tokenizer_object=words, eos_token="</s>").save_pretrained(original)
    config = RTNConfig(bits=4, group_size=GROUP, sym=True, desc_act=False)
    maker = gptqmodel.GPTQModel.load(original, config, dtype=torch.float16)
    with patch.object(RTN, "quantize", round_as_we_do):
        maker.quantize(None)
    maker.save(folder)


def round_in_place(linear, scheme):
    """Returns the scales, and zero points that count from 0 as the makers' do."""
    rounded = round_to_nearest(linear.weight.data, scheme)
    linear.weight.data = rounded.dequantised.to(linear.weight.dtype)
    return rounded.scales, rounded.zeros + 8


@pytest.mark.parametrize(
    ("name", "save"), [("qwen2-awq", save_with_autoawq), ("llama-gptq", save_with_gptqmodel)]
)
def test_the_makers_save_the_same_tensors_and_config(name, save, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # It fails with the one that two cores get.
    monkeypatch.chdir(tmp_path)  # It writes logs there.
    recipe, theirs = RECIPES[name], tmp_path / "theirs"
    original = write(replace(recipe, writer=None, schemes={}), tmp_path / "original").folder
    save(str(original), str(theirs))
    ours = write(recipe, tmp_path / "ours").folder

    tensors = [load_file(folder / "model.safetensors") for folder in (ours, theirs)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert config_of(ours) == config_of(theirs)


def config_of(folder):
    """Without what GPTQModel copies from the tokenizer, and its record of the run."""
    config = json.loads((folder / "config.json").read_text())
    del config["pad_token_id"]
    config["quantization_config"].pop("meta", None)
    return config
