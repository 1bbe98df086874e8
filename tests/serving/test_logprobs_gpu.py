"""In a whole vLLM, our logprobs are as near to an fp32 reference as stock's are."""

import functools
from dataclasses import replace

import pytest

from tests.serving import engine
from tests.serving.checkpoints import RECIPES
from tests.serving.formats import OneGlobalScale
from tests.serving.logprobs import assert_as_near_as_stock, start_all

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

MODELS = (
    *("llama-gptq", "qwen2-awq", "llama-w4a16", "reordered", "llama-fp8-block", "qwen2-fp8"),
    *("fp4", "8-bit", "shared-fp8", "moe-w4a16", "moe-fp4", "gpt-oss"),
)
"""Between them they hold every format, and FP8 in each layout. The slowest come last."""


@pytest.fixture(scope="module")
def checkpoint(checkpoint):
    @functools.cache
    def that_stock_reads_rightly(name):
        recipe = RECIPES[name]
        return checkpoint(replace(recipe, writer=OneGlobalScale) if "fp4" in name else recipe)

    return that_stock_reads_rightly


@pytest.fixture(scope="module")
def engines(request, checkpoint, tmp_path_factory):
    yield from start_all("vllm.general_plugins", engine, request, checkpoint, tmp_path_factory)


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_are_as_near_to_the_reference_as_stocks(name, engines, checkpoint):
    stock, ours = engines[name]
    assert_as_near_as_stock(name, checkpoint(name), stock, ours)
    assert ours.answers()["graphs"]
