"""The GPU's time for one of a server's steps, without the gaps in which it would wait for the host.

A kernel that only spins goes first, and the host queues the whole step behind it. The step then
runs between two events. If the first has passed by the time that the host is done, the host was
not ahead: the sample says so, and the next step gets a longer head start.
"""

import torch

from benchmarks.engines.figures import Sample

_CYCLES_PER_MS = 2_000_000
_MAX_HEAD_START_MS = 160


class StepTimer:
    """For steps of one size."""

    def __init__(self, head_start_ms: int = 10) -> None:
        self._head_start_ms = head_start_ms

    def begin(self) -> None:
        self._start = torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        torch.cuda._sleep(self._head_start_ms * _CYCLES_PER_MS)
        self._start.record()

    def finish(self) -> Sample:
        """In microseconds."""
        end = torch.cuda.Event(enable_timing=True)
        end.record()
        if waited_for_host := self._start.query():
            self._head_start_ms = min(2 * self._head_start_ms, _MAX_HEAD_START_MS)
        end.synchronize()
        return Sample(1e3 * self._start.elapsed_time(end), waited_for_host)
