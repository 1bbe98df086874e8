"""Judging a server's logprobs, and its start-up table."""

import random
import re
from typing import NamedTuple

import torch

from tests.serving.checkpoints import VOCABULARY, WRONG_ROW

PROMPT = random.Random(0).choices(range(VOCABULARY), k=37)
SPECIAL_ROUTER = re.compile("left: a (Gate|TinyGemm)Linear has kernels of its own")


def prompt_errors(server, model, prompt=PROMPT):
    (expected,) = model.reference([prompt])
    return _rms(torch.from_numpy(server.logprobs(prompt)) - expected)


def assert_computes(server, model, prompt=PROMPT):
    errors = prompt_errors(server, model, prompt)
    assert errors.mean() < model.recipe.rounding_error
    assert errors.max() < WRONG_ROW


def owners(model, multiplying):
    """For the head and each layer of the types `multiplying`, the package whose method it has."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, multiplying)}
    if hasattr(getattr(model, "lm_head", None), "quant_method"):
        layers["lm_head"] = model.lm_head
    return {
        name: type(layer.quant_method).__module__.partition(".")[0]
        for name, layer in layers.items()
    }


class Errors(NamedTuple):
    """Of each token's logprobs."""

    prompt: torch.Tensor
    generated: torch.Tensor


def token_errors(model, answers):
    """Of what `engine.serve` returns."""
    sequences, prompt, generated = answers["sequences"], [], []
    references = model.reference([sequence["tokens"] for sequence in sequences])
    for sequence, reference in zip(sequences, references, strict=True):
        given = zip(sequence["prompt"] + sequence["generated"], reference[:-1], strict=True)
        errors = [
            _rms(torch.tensor([logprob - expected[token] for token, logprob in best]))
            for best, expected in given
        ]
        prompt += errors[: len(sequence["prompt"])]
        generated += errors[len(sequence["prompt"]) :]
    return Errors(torch.stack(prompt), torch.stack(generated))


def _rms(differences):
    return differences.square().mean(-1).sqrt()


def table(server):
    """For each layer that multiplies, what the start-up table says of it. That must be true."""
    rows = re.findall(r"(?m)^  (\S+) +(\d+)  ((?:taken|left): .*)$", server.log())
    owners, said = server.owners(), {}
    for pattern in {pattern for pattern, _, _ in rows}:
        names = [name for name in owners if re.sub(r"\d+(?=\.)", "*", name) == pattern]
        texts = [text for each, count, text in rows if each == pattern for _ in range(int(count))]
        assert len(names) == len(texts), pattern
        taken = [name for name in names if owners[name] == "gemmtune"]
        said |= zip(taken + [name for name in names if name not in taken], texts, strict=True)
    assert {name: text.startswith("taken") for name, text in said.items()} == {
        name: owner == "gemmtune" for name, owner in owners.items()
    }
    return said


def left(server):
    """Each layer that the server keeps, with the reason. Some routers are always kept."""
    return {
        name: text
        for name, text in table(server).items()
        if text.startswith("left") and not SPECIAL_ROUTER.search(text)
    }
