"""SGLang loads each format from disk, we take its layers, and it computes what it should."""

import pytest

from tests.serving.checkpoints import RECIPES
from tests.serving.judging import left
from tests.serving.sglang.judging import assert_serves


@pytest.mark.parametrize("name", RECIPES)
def test_every_layer_is_taken_and_multiplies_as_the_checkpoint_says(name, checkpoint, cpu_server):
    model, server = checkpoint(name), cpu_server()
    server.start(model.folder)
    assert not left(server)
    assert server.separate_gates() == []
    assert_serves(server, model)
