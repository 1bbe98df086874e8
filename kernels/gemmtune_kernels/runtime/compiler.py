"""From a kernel's source to its cubin, through the cache. No GPU is needed."""

import functools
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from threading import Lock, Thread

from gemmtune_kernels.runtime import cache, nvrtc
from gemmtune_kernels.runtime.cubin import Cubin
from gemmtune_kernels.runtime.sources import digest, read_with_headers
from gemmtune_kernels.values.architecture import architecture
from gemmtune_kernels.values.errors import CompileError
from gemmtune_kernels.values.plan import KernelSource

_FIXED_OPTIONS = ("--std=c++17", "--ptxas-options=-v")
_MOST_CHILDREN = 16
"""A container often sees far more cores than it may use."""
_CHILD_IDLE_S = 2.0
"""After this long without work a child ends, and its memory is free again."""

_refusals: dict[str, str] = {}


def compile_kernel(source: KernelSource, arch: int) -> Cubin:
    """Compile in this thread, unless the cubin is cached or a child is already at work on it."""
    program = _program(source, arch)
    key = _key(program)
    queued = _background.find(key)
    if queued and queued.running():
        return queued.result()
    return _build(key, program, nvrtc.compile_here)


def compile_later(source: KernelSource, arch: int) -> Future[Cubin]:
    """Compile in a child process. One runs on each core."""
    program = _program(source, arch)
    key = _key(program)
    if cubin := cache.read(key):
        finished: Future[Cubin] = Future()
        finished.set_result(cubin)
        return finished
    return _background.submit(key, program)


def options(arch: int) -> list[str]:
    """All that NVRTC is told, besides a source's own macros."""
    chosen = [f"-arch={architecture(arch).target}", *_FIXED_OPTIONS]
    if spin_limit := os.environ.get("GEMMTUNE_SPIN_LIMIT"):
        if not spin_limit.isdecimal():
            raise CompileError(f"GEMMTUNE_SPIN_LIMIT must be a number, not {spin_limit[:40]!r}")
        chosen.append(f"-DSPIN_LIMIT={spin_limit}")
    if os.environ.get("GEMMTUNE_LINE_INFO"):
        chosen.append("-lineinfo")
    return chosen


def _program(source: KernelSource, arch: int) -> nvrtc.Program:
    defines = (f"-D{name}={value:d}" for name, value in source.defines)
    return nvrtc.Program(read_with_headers(source.file), (*options(arch), *defines))


def _key(program: nvrtc.Program) -> str:
    return digest(nvrtc.version(), _files_digest(program.files), program.options)


@functools.cache
def _files_digest(files: Hashable) -> str:
    return digest(files)


def _build(key: str, program: nvrtc.Program, run: Callable[[nvrtc.Program], Cubin]) -> Cubin:
    if key in _refusals:
        raise nvrtc.Refusal(_refusals[key])
    cubin = cache.read(key)
    if cubin is None:
        try:
            cubin = run(program)
        except nvrtc.Refusal as refusal:
            _refusals[key] = str(refusal)
            raise
        cache.write(key, cubin)
    return cubin


class _Background:
    """The compilations that are queued or running. Each thread only waits for a child.

    They are daemons, unlike an executor's, so that a long queue cannot hold up the process's exit.
    """

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._queue: SimpleQueue[tuple[str, nvrtc.Program]] = SimpleQueue()
        self._futures: dict[str, Future[Cubin]] = {}
        self._unstarted_threads = min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)
        self._lock = Lock()

    def find(self, key: str) -> Future[Cubin] | None:
        return self._futures.get(key)

    def submit(self, key: str, program: nvrtc.Program) -> Future[Cubin]:
        with self._lock:
            future = self.find(key)
            if future is None:
                future = self._futures[key] = Future()
                self._queue.put((key, program))
                if self._unstarted_threads:
                    self._unstarted_threads -= 1
                    Thread(target=self._work, name="gemmtune-compile", daemon=True).start()
            return future

    def _work(self) -> None:
        child = nvrtc.ChildCompiler()
        while True:
            try:
                key, program = self._queue.get(timeout=_CHILD_IDLE_S)
            except Empty:
                child.end()
                key, program = self._queue.get()
            future = self._futures[key]
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(_build(key, program, child.compile))
                except Exception as error:
                    future.set_exception(error)
            del self._futures[key]


_background = _Background()
