from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from gemmtune_kernels.timing import measurer, timer


class FakeStream(nullcontext):
    """One stream and its clock. Work takes no real time, and a capture collects it."""

    ptr = 7

    def __init__(self):
        super().__init__()
        self.clock_us = 0.0
        self.captured = None
        self.log = []
        self.event_times_us = {}

    def run(self, name, duration_us):
        if self.captured is None:
            self.log.append(name)
            self.clock_us += duration_us
        else:
            self.captured.append((name, duration_us))

    def synchronize(self):
        self.log.append("drain")

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        work, self.captured = self.captured, None
        return SimpleNamespace(
            launch=lambda _: [self.run(*each) for each in work], upload=lambda _: None
        )

    def event(self):
        return SimpleNamespace(ptr=object(), synchronize=lambda: self.log.append("wait"))

    def record(self, event, handle):
        assert handle == self.ptr
        self.log.append("event")
        self.event_times_us[event] = self.clock_us

    def elapsed_ms(self, start, stop):
        return (self.event_times_us[stop.ptr] - self.event_times_us[start.ptr]) / 1e3


@pytest.fixture
def stream(monkeypatch):
    """The only stream of a fake CuPy."""
    stream = FakeStream()
    cuda = SimpleNamespace(
        Event=stream.event,
        Stream=lambda non_blocking: stream,
        get_current_stream=lambda: stream,
        get_elapsed_time=stream.elapsed_ms,
        runtime=SimpleNamespace(eventRecord=stream.record, deviceSynchronize=lambda: None),
    )
    for module in (measurer, timer):
        monkeypatch.setattr(module, "load_cupy", lambda: SimpleNamespace(cuda=cuda))
    return stream
