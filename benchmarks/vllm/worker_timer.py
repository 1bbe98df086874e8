"""Puts a timer round the steps of one of vLLM's workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from benchmarks.engines.figures import Sample
from benchmarks.engines.step_timer import StepTimer


class WorkerTimer:
    """Times those steps that have so many requests, and so many tokens in all."""

    def __init__(self, worker: Any, *, requests: int, tokens: int, head_start_ms: int = 10) -> None:
        self._worker, self._size = worker, (requests, tokens)
        self._timer = StepTimer(head_start_ms)

    @contextmanager
    def timing(self) -> Iterator[list[Sample]]:
        """The list fills with microseconds."""
        execute_model, sample_tokens = self._worker.execute_model, self._worker.sample_tokens
        samples: list[Sample] = []
        is_timed = False

        def begin(step: Any, *more: Any) -> Any:
            nonlocal is_timed
            size = (len(step.num_scheduled_tokens), step.total_num_scheduled_tokens)
            if is_timed := size == self._size:
                self._timer.begin()
            return execute_model(step, *more)

        def finish(*arguments: Any) -> Any:
            output = sample_tokens(*arguments)
            if is_timed:
                samples.append(self._timer.finish())
            return output

        with patch.multiple(self._worker, execute_model=begin, sample_tokens=finish):
            yield samples
