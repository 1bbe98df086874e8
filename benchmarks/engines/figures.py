"""What an engine tells the benchmark."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

COMPARED_LOGITS = 1024


class Sample(NamedTuple):
    value: float
    waited_for_host: bool = False
    """Whether the time of a step may include gaps in which the GPU had nothing to do."""


Round = dict[str, list[Sample]]
"""One turn's samples, by the column of the table that they belong to."""


@dataclass
class Facts:
    """What an engine knows once it is warm. A server tells none of it."""

    profiled_bytes: int | None = None
    """The most that PyTorch held as the server sized its KV cache, weights included."""
    logits: list[float] = field(default_factory=list)
    """Some of those that follow one prompt, which is the same in every engine."""
    finite: bool = True
    distinct_tokens: int | None = None
    """In the last step of the largest batch. Experts are used evenly only if tokens vary."""
    methods: dict[str, int] = field(default_factory=dict)
    """How many layers each of the server's methods, or of gemmtune's, runs."""
    kernel: str | None = None
    """The one that stock chose for the case's format, if the server's layers say."""


def count_methods(layers: Iterable[object]) -> dict[str, int]:
    methods = filter(None, (getattr(layer, "quant_method", None) for layer in layers))
    return dict(Counter(f"{type(each).__module__}.{type(each).__name__}" for each in methods))


@dataclass
class Figures:
    """Of one engine. What it measured before a failure is kept."""

    start_s: float | None = None
    facts: Facts | None = None
    samples: Round = field(default_factory=dict)
    failure: str | None = None

    def add(self, samples: Round) -> None:
        for column, more in samples.items():
            self.samples.setdefault(column, []).extend(more)

    def highest(self, column: str) -> Sample | None:
        return max(self.samples.get(column, ()), default=None)

    def median(self, column: str) -> Sample | None:
        samples = self.samples.get(column)
        if not samples:
            return None
        clean = [sample for sample in samples if not sample.waited_for_host]
        return Sample(median(sample.value for sample in clean or samples), not clean)
