"""Judging what a whole SGLang computes."""

from tests.serving.checkpoints import WRONG_ROW
from tests.serving.judging import PROMPT, token_errors

FEW_REQUESTS = [(PROMPT, 4), (PROMPT[:3], 6)]


def assert_serves(server, model, requests=FEW_REQUESTS):
    """Prefill and decode take different paths through a model, so both are judged."""
    for errors in token_errors(model, server.serve(requests)):
        assert errors.mean() < model.recipe.rounding_error
        assert errors.max() < WRONG_ROW
