"""The requests that engines are timed on."""

import random

from benchmarks.engines.cases import BATCHES, LLAMA_8B, QWEN3_30B_A3B

DECODE_COLUMNS = {batch: f"batch {batch}" for batch in BATCHES}
PREFILL_COLUMN = "prefill"
NEW_TOKENS = 11
"""Prompts take up to three steps, which leaves eight or more in which the whole batch decodes."""
PREFILLS = 2
STEP_CACHE_TOKENS = 14 * 1024

SERVED_COLUMNS = {requests: f"{requests} at once" for requests in (1, 16, 64)}
SERVED_PROMPT_TOKENS = 64
SERVED_NEW_TOKENS = 256
SERVED_CACHE_TOKENS = 22 * 1024

_VOCABULARY = range(min(LLAMA_8B["vocab_size"], QWEN3_30B_A3B["vocab_size"]))


def context_tokens(batch: int) -> int:
    """Large batches have short prompts, so that several engines' caches fit on a GPU."""
    return min(256, 8192 // batch)


def prompts(count: int, tokens: int) -> list[list[int]]:
    """They differ from one another, and are the same in every engine."""
    return [random.Random(seed).choices(_VOCABULARY, k=tokens) for seed in range(count)]
