"""An engine whose scheduler times its own steps on the GPU, from the first kernel to the last."""

import multiprocessing
from functools import partial

from benchmarks.engines.cases import PREFILL_TOKENS
from benchmarks.engines.engine import Benchmark
from benchmarks.engines.figures import Facts, Round, Sample
from benchmarks.engines.traffic import (
    DECODE_COLUMNS,
    NEW_TOKENS,
    PREFILL_COLUMN,
    PREFILLS,
    context_tokens,
    prompts,
)
from benchmarks.sglang import scheduler


def main() -> None:
    from sglang.srt.entrypoints.engine import Engine

    benchmark, news = Benchmark(), multiprocessing.get_context("spawn").SimpleQueue()
    Engine.run_scheduler_process_func = staticmethod(partial(scheduler.run, news))
    engine = Engine(**benchmark.arguments)
    benchmark.announce_loaded()
    facts: Facts = news.get()

    def generate(column: str, token_ids: list[list[int]], new_tokens: int) -> list[Sample]:
        greedy = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        answers = engine.generate(input_ids=token_ids, sampling_params=greedy)
        engine.get_server_info()  # The scheduler runs one step ahead. Let it finish that.
        steps: list[scheduler.Step] = []
        while not news.empty():
            steps.append(news.get())
        for step in steps:
            facts.finite &= step.is_finite
            facts.logits = facts.logits or step.logits
        if len(answers) == max(DECODE_COLUMNS):
            facts.distinct_tokens = len({answer["output_ids"][-1] for answer in answers})
        return [step.sample for step in steps if step.column == column]

    def measure() -> Round:
        samples = {
            column: generate(column, prompts(batch, context_tokens(batch)), NEW_TOKENS)
            for batch, column in DECODE_COLUMNS.items()
        }
        prefills = (
            generate(PREFILL_COLUMN, prompts(1, PREFILL_TOKENS), 1) for _ in range(PREFILLS)
        )
        return samples | {PREFILL_COLUMN: [sample for each in prefills for sample in each]}

    measure()  # To compile what is left, and to look at the logits.
    benchmark.take_turns(facts, measure)


if __name__ == "__main__":
    main()
