"""`benchmarks.sglang.steps` on a fake H100, whose every step takes a millisecond."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.sglang import steps
from tests.serving.serving_gpu import ServingGpu
from tests.serving.sglang import cpu_worker


class _Event(SimpleNamespace):
    record = synchronize = query = staticmethod(lambda: False)
    elapsed_time = staticmethod(lambda end: 1.0)


if __name__ == "__main__":
    ServingGpu(pytest.MonkeyPatch(), "h100")
    cpu_worker.fork_ranks()
    torch.cuda.Event, torch.cuda._sleep = _Event, lambda cycles: None
    torch.cuda.memory_reserved = lambda *_: 1
    steps.main()
