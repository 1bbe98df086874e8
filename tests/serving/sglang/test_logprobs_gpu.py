"""In a whole SGLang, our logprobs are as near to an fp32 reference as stock's are."""

import pytest

from tests.serving.logprobs import assert_as_near_as_stock, start_all
from tests.serving.sglang import engine

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

MODELS = (
    *("llama-w4a16", "qwen2-fp8", "moe-fp8-block", "moe-w4a16"),
    *("moe-modelopt-nvfp4", "moe-w4a8", "gpt-oss"),
)
"""The slowest come last."""


@pytest.fixture(scope="module")
def engines(request, checkpoint, tmp_path_factory):
    yield from start_all("sglang.srt.plugins", engine, request, checkpoint, tmp_path_factory)


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_are_as_near_to_the_reference_as_stocks(name, engines, checkpoint):
    stock, ours = engines[name]
    assert_as_near_as_stock(name, checkpoint(name), stock, ours)
    assert "cuda graph: True" in ours.log()
