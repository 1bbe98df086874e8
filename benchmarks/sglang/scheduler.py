"""SGLang's scheduler process, given random weights and a timer round its steps."""

from multiprocessing.queues import SimpleQueue
from typing import Any, NamedTuple

import torch

from benchmarks.engines.cases import PREFILL_TOKENS
from benchmarks.engines.figures import COMPARED_LOGITS, Facts, Sample, count_methods
from benchmarks.engines.step_timer import StepTimer
from benchmarks.engines.traffic import DECODE_COLUMNS, PREFILL_COLUMN
from benchmarks.engines.weights import randomise

_COLUMNS = {(batch, batch): column for batch, column in DECODE_COLUMNS.items()}
_COLUMNS[1, PREFILL_TOKENS] = PREFILL_COLUMN
"""By a step's requests and tokens."""
_USUAL_NAMES = {
    "deep_gemm": "DeepGEMM",
    "deepgemm": "DeepGEMM",
    "flashinfer": "FlashInfer",
    "marlin": "Marlin",
    "triton": "Triton",
    # These methods hold no choice.
    "CompressedTensorsW8A8Fp8": "CUTLASS",
    "CompressedTensorsWNA16": "Marlin",
    "UnquantizedLinearMethod": "cuBLAS",
}


class Step(NamedTuple):
    column: str
    sample: Sample
    is_finite: bool
    logits: list[float]
    """Only a prefill has any, since its tokens are the same in every engine."""


def run(news: "SimpleQueue[Facts | Step]", *arguments: Any, **options: Any) -> None:
    """Sends what it knows of the loaded model, and then each step that belongs to a column."""
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_loader import loader

    initialize, forward, sample = ModelRunner.initialize, ModelRunner.forward, ModelRunner.sample
    timers = {column: StepTimer() for column in DECODE_COLUMNS.values()}
    timers[PREFILL_COLUMN] = StepTimer(head_start_ms=40)
    column: str | None = None

    def initialize_and_tell(runner: Any) -> None:
        initialize(runner)
        news.put(_facts(runner.model))

    def begin(runner: Any, batch: Any, *more: Any, **named: Any) -> Any:
        nonlocal column
        if column := _COLUMNS.get((batch.batch_size, len(batch.positions))):
            timers[column].begin()
        return forward(runner, batch, *more, **named)

    def finish(runner: Any, output: Any, *more: Any, **named: Any) -> Any:
        tokens = sample(runner, output, *more, **named)
        if column:
            time, logits = timers[column].finish(), output.next_token_logits
            compared = logits[0, :COMPARED_LOGITS].tolist() if column == PREFILL_COLUMN else []
            news.put(Step(column, time, bool(logits.isfinite().all()), compared))
        return tokens

    loader.initialize_dummy_weights = randomise
    ModelRunner.initialize = initialize_and_tell
    ModelRunner.forward, ModelRunner.sample = begin, finish
    run_scheduler_process(*arguments, **options)


def _facts(model: Any) -> Facts:
    torch.cuda.empty_cache()  # As SGLang does before it sizes its cache.
    mlp = model.model.layers[0].mlp
    return Facts(
        profiled_bytes=torch.cuda.memory_reserved(),
        methods=count_methods(model.modules()),
        kernel=_kernel_of(mlp.experts if hasattr(mlp, "experts") else mlp.down_proj),
    )


def _kernel_of(layer: Any) -> str:
    """The choice that a layer holds, by its usual name where that is known."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    if runner := getattr(method, "runner", None):
        chosen: str = runner.runner_backend.value
    elif multiply := getattr(method, "w8a8_block_fp8_linear", None):
        chosen = multiply.__name__.partition("_")[0]
    else:
        chosen = type(method).__name__
    return _USUAL_NAMES.get(chosen, chosen)
