"""In a whole vLLM, our logprobs are as near to an fp32 reference as stock's are."""

import pytest

from tests.serving import engine
from tests.serving.logprobs import assert_as_near_as_stock, start_all

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

MODELS = (
    *("gpt-oss", "moe-fp4", "moe-w4a16", "shared-fp8", "8-bit", "fp4", "qwen2-fp8"),
    *("llama-fp8-block", "reordered", "llama-w4a16", "qwen2-awq", "llama-gptq"),
)
"""Between them they hold every format, and FP8 in each layout. The slowest come first."""


@pytest.fixture(scope="module")
def engines(request, checkpoint, tmp_path_factory):
    yield from start_all("vllm.general_plugins", engine, request, checkpoint, tmp_path_factory)


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_are_as_near_to_the_reference_as_stocks(name, engines, checkpoint):
    stock, ours = engines[name]
    assert_as_near_as_stock(name, checkpoint(name), stock, ours)
    assert ours.answers()["graphs"]
