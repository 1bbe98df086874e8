"""A real GPU on which one candidate of a problem is swapped for a kernel that misbehaves."""

from contextlib import contextmanager

import cupy

from gemmtune_kernels.measure.cuda_gpu import CudaGpu
from gemmtune_kernels.measure.ranking import is_library

SOURCE = r"""
extern "C" __global__ void wrong(int*) {}
extern "C" __global__ void fault(int* nowhere) { *nowhere = 1; }
extern "C" __global__ void overrun(int*) {
    const long long start = clock64();
    while (clock64() - start < 16000000000LL) {}  // About 8 s.
}
"""


class RogueKernel:
    workspace_bytes = 0

    def __init__(self, name, stream):
        self._stream = stream
        self._kernel = cupy.RawKernel(SOURCE, name)
        self._kernel.compile()

    def launch(self, operands, stream, workspace):
        with self._stream:
            self._kernel((1,), (1,), (cupy.uint64(16),))


class RogueGpu(CudaGpu):
    """The script names the kernel. It replaces the first of our own that the problem tries."""

    def __init__(self, script):
        super().__init__()
        self.script = script

    @contextmanager
    def track(self, problem, watch):
        self.script.note("try", problem)
        self.action = self.script.action(problem)
        with super().track(problem, watch) as track:
            yield track

    def load(self, problem, spec):
        if self.action and not is_library(spec):
            event = f"swapped for {self.action}"
            if not self.script.events(event):
                self.script.note(event, spec)
            if self.script.events(event, spec):
                return RogueKernel(self.action, self.stream)
        return super().load(problem, spec)
