"""Timing kernels against each other, by replaying CUDA graphs."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from gemmtune_kernels.runtime.driver import translated_errors
from gemmtune_kernels.timing.criteria import ConfidenceInterval, StoppingCriterion
from gemmtune_kernels.timing.measurement import Measurement
from gemmtune_kernels.timing.timer import CudaTimer, load_cupy
from gemmtune_kernels.values.errors import GemmtuneError, GpuBusy, GpuFault

Spec = TypeVar("Spec")
Launcher = Callable[[Spec, int, int], object]
"""Queues one launch of a spec, on the given copy of the weights and the given stream's handle."""

_MOST_LAUNCHES = 128
"""In a graph that is repeated only to make it longer."""
_SETTLED_US = 1000.0
"""What the previous graph left in the caches hardly touches a graph that runs for this long."""


class Measurer:
    """Times launches as a model would see them: weights cold, and the host out of the way.

    A sample is one replay of a graph that goes through every copy of the weights. Each round takes
    one sample of each spec, in a new order, so that drifting clocks touch all alike. Rounds go on
    until the criterion is satisfied for every spec.

    A spec whose launch is refused gets a failed `Measurement`. `GpuFault` and `GpuBusy` are raised,
    since nothing else could be measured after them.

    Args:
        criterion: A 95% interval within ± 1% by default.
        sample_us: How long a sample lasts at least. It includes the few µs of starting a graph.
    """

    def __init__(
        self, criterion: StoppingCriterion | None = None, *, sample_us: float = 250.0
    ) -> None:
        self._criterion = criterion or ConfidenceInterval()
        self._sample_us = sample_us
        self._cuda = load_cupy().cuda
        self._own_stream = None
        self._random = random.Random()

    def measure(
        self,
        specs: Sequence[Spec],
        launcher: Launcher[Spec],
        stream: Any = None,
        *,
        copies: int = 1,
    ) -> list[Measurement]:
        """One measurement for each spec, in order. `stream` is a CuPy stream, not the default."""
        if copies < 1:
            raise ValueError(f"copies must be at least 1, not {copies}")
        failures: dict[int, Measurement] = {}
        graphs: dict[int, _Graph] = {}
        with self._on(stream) as stream:
            launches = 0
            for number, spec in enumerate(specs):
                try:
                    if not launches:
                        rotation = _Graph(spec, launcher, stream, copies, copies)
                        launches = rotation.launches_to_last(self._sample_us)
                    graphs[number] = _Graph(spec, launcher, stream, copies, launches)
                except GemmtuneError as error:
                    failures[number] = _failed(error)
            self._race(list(graphs.values()))
            stream.synchronize()
        return [
            failures.get(number) or Measurement(tuple(graphs[number].samples_us))
            for number in range(len(specs))
        ]

    def measure_one(
        self, spec: Spec, launcher: Launcher[Spec], stream: Any = None, *, copies: int = 1
    ) -> Measurement:
        return self.measure([spec], launcher, stream, copies=copies)[0]

    def cold_run(self, spec: Spec, launcher: Launcher[Spec], stream: Any = None) -> Measurement:
        """Launch once and wait, to find errors. The one sample includes the host's delay."""
        with self._on(stream) as stream:
            try:
                with translated_errors(), CudaTimer() as timer:
                    timer.start(stream)
                    launcher(spec, 0, stream.ptr)
                    timer.stop(stream)
                    return Measurement((timer.elapsed_ms() * 1e3,))
            except GemmtuneError as error:
                return _failed(error)

    @contextmanager
    def _on(self, stream: Any) -> Iterator[Any]:
        with translated_errors():
            if stream is None:
                stream = self._own_stream = self._own_stream or self._cuda.Stream(non_blocking=True)
            self._cuda.runtime.deviceSynchronize()  # Operands may come from any stream.
            with stream:
                yield stream

    def _race(self, graphs: list["_Graph"]) -> None:
        started = time.perf_counter()
        while graphs:
            self._random.shuffle(graphs)
            # The whole round is queued at once. The first lead-in lets the host get ahead.
            for place, graph in enumerate(graphs):
                graph.queue_sample(lead_in=place == 0 or graph.last_us < _SETTLED_US)
            if graphs[-1].last_us < _SETTLED_US:
                graphs[-1].replay()  # A rest after each short round would ease the power cap.
            for graph in graphs:
                graph.collect_sample()
            elapsed_s = time.perf_counter() - started
            if all(self._criterion.satisfied(graph.samples_us, elapsed_s) for graph in graphs):
                return


class _Graph:
    """Launches of one spec, captured, and the samples taken of them so far."""

    def __init__(
        self, spec: Spec, launcher: Launcher[Spec], stream: Any, copies: int, launches: int
    ) -> None:
        self.samples_us: list[float] = []
        self.last_us = 0.0
        self._stream, self._launches = stream, launches
        self._timer = CudaTimer()
        with translated_errors():
            launcher(spec, 0, stream.ptr)  # Lets it load and allocate what a capture would refuse.
            stream.begin_capture()
            try:
                for launch in range(launches):
                    launcher(spec, launch % copies, stream.ptr)
            except BaseException:
                with suppress(RuntimeError):  # The first error is the one that explains.
                    stream.end_capture()
                raise
            self._graph = stream.end_capture()
            self._graph.upload(stream)  # Or else the first replay would be slow.

    def replay(self) -> None:
        self._graph.launch(self._stream)

    def queue_sample(self, lead_in: bool) -> None:
        if lead_in:
            self.replay()
        self._timer.start(self._stream)
        self.replay()
        self._timer.stop(self._stream)

    def collect_sample(self) -> None:
        self.last_us = self._timer.elapsed_ms() * 1e3
        self.samples_us.append(self.last_us / self._launches)

    def launches_to_last(self, duration_us: float) -> int:
        """Always a multiple of this graph's."""
        self.queue_sample(lead_in=True)
        self.collect_sample()
        repeats = math.ceil(duration_us / max(self.last_us, 1.0))
        return self._launches * max(min(repeats, _MOST_LAUNCHES // self._launches), 1)


def _failed(error: GemmtuneError) -> Measurement:
    if isinstance(error, (GpuFault, GpuBusy)):
        raise error
    return Measurement(failure=str(error) or type(error).__name__)
