"""An engine that times its own steps on the GPU, from the first kernel to the last."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm import LLM, SamplingParams
from vllm.v1.worker.gpu_worker import Worker

from benchmarks.engines.cases import PREFILL_TOKENS
from benchmarks.engines.engine import Benchmark
from benchmarks.engines.figures import COMPARED_LOGITS, Facts, Round, count_methods
from benchmarks.engines.traffic import (
    DECODE_COLUMNS,
    NEW_TOKENS,
    PREFILL_COLUMN,
    PREFILLS,
    context_tokens,
    prompts,
)
from benchmarks.vllm.worker_timer import WorkerTimer


def main() -> None:
    benchmark = Benchmark()
    facts = Facts()
    with _noting_profiled_memory(facts):
        # Without async scheduling, sampling waits for the GPU before it returns.
        llm = LLM(**benchmark.arguments, async_scheduling=True)
    benchmark.announce_loaded()

    worker = llm.llm_engine.model_executor.driver_worker.worker
    _warm_up(llm, worker.get_model(), facts)
    timers = {batch: WorkerTimer(worker, requests=batch, tokens=batch) for batch in DECODE_COLUMNS}
    prefill_timer = WorkerTimer(worker, requests=1, tokens=PREFILL_TOKENS, head_start_ms=40)

    def measure() -> Round:
        samples = {}
        for batch, column in DECODE_COLUMNS.items():
            with timers[batch].timing() as samples[column]:
                _decode(llm, batch)
        with prefill_timer.timing() as samples[PREFILL_COLUMN]:
            for _ in range(PREFILLS):
                _prefill(llm)
        return samples

    benchmark.take_turns(facts, measure)


@contextmanager
def _noting_profiled_memory(facts: Facts) -> Iterator[None]:
    """vLLM's own figure counts what other processes allocate meanwhile. This one does not."""
    profile = Worker.determine_available_memory

    @functools.wraps(profile)
    def noting(worker: Worker) -> int:
        torch.cuda.reset_peak_memory_stats()
        available_bytes: int = profile(worker)
        facts.profiled_bytes = torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()  # Other engines are starting too.
        return available_bytes

    with patch.object(Worker, "determine_available_memory", noting):
        yield


def _warm_up(llm: LLM, model: Any, facts: Facts) -> None:
    """Runs all that will be timed, and looks at the logits meanwhile."""

    def inspect(_module: object, _inputs: object, logits: torch.Tensor) -> None:
        facts.finite &= bool(logits.isfinite().all())
        facts.logits = facts.logits or logits[0, :COMPARED_LOGITS].tolist()

    with model.logits_processor.register_forward_hook(inspect):
        for batch in DECODE_COLUMNS:
            facts.distinct_tokens = len(set(_decode(llm, batch)))
        _prefill(llm)
    facts.methods = count_methods(model.modules())
    torch.cuda.empty_cache()


def _decode(llm: LLM, batch: int) -> list[int]:
    return _last_tokens(llm, prompts(batch, context_tokens(batch)), NEW_TOKENS)


def _prefill(llm: LLM) -> None:
    _last_tokens(llm, prompts(1, PREFILL_TOKENS), 1)


def _last_tokens(llm: LLM, token_ids: list[list[int]], new_tokens: int) -> list[int]:
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    answers = llm.generate([{"prompt_token_ids": ids} for ids in token_ids], greedy, use_tqdm=False)
    return [answer.outputs[0].token_ids[-1] for answer in answers]


if __name__ == "__main__":
    main()
