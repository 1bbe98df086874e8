"""From a kernel's source to its cubin, through the cache. No GPU is needed."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock

from gemmtune_kernels.device import HOPPER_ARCH
from gemmtune_kernels.errors import CompileError
from gemmtune_kernels.plan import KernelSource
from gemmtune_kernels.runtime import cache, nvrtc
from gemmtune_kernels.runtime.cubin import Cubin
from gemmtune_kernels.runtime.sources import digest, read_with_headers

FIXED_OPTIONS = ("--std=c++17", "--ptxas-options=-v")


def compile_kernel(source: KernelSource, arch: int) -> Cubin:
    """Compile in this thread, unless the cubin is cached or a child is already at work on it."""
    program = _program(source, arch)
    key = _key(program)
    queued = _background.find(key)
    if queued and queued.running():
        return queued.result()
    return _build(key, program, nvrtc.compile_here)


def compile_later(source: KernelSource, arch: int) -> Future[Cubin]:
    """Compile in a child process. As many run at once as there are cores."""
    program = _program(source, arch)
    key = _key(program)
    if cubin := cache.read(key):
        finished: Future[Cubin] = Future()
        finished.set_result(cubin)
        return finished
    return _background.submit(key, program)


def debug_options() -> list[str]:
    options = []
    if spin_limit := os.environ.get("GEMMTUNE_SPIN_LIMIT"):
        if not spin_limit.isdecimal():
            raise CompileError(f"GEMMTUNE_SPIN_LIMIT must be a number, not {spin_limit[:40]!r}")
        options.append(f"-DSPIN_LIMIT={spin_limit}")
    if os.environ.get("GEMMTUNE_LINE_INFO"):
        options.append("-lineinfo")
    return options


def _program(source: KernelSource, arch: int) -> nvrtc.Program:
    target = f"-arch=sm_{arch}a" if arch == HOPPER_ARCH else f"-arch=sm_{arch}"
    defines = (f"-D{name}={value:d}" for name, value in source.defines)
    options = (target, *FIXED_OPTIONS, *defines, *debug_options())
    return nvrtc.Program(read_with_headers(source.file), options)


def _key(program: nvrtc.Program) -> str:
    return digest(nvrtc.version(), *program)


def _build(key: str, program: nvrtc.Program, run: Callable[[nvrtc.Program], Cubin]) -> Cubin:
    cubin = cache.read(key)
    if cubin is None:
        cubin = run(program)
        cache.write(key, cubin)
    return cubin


class _Background:
    """The compilations that are queued or running. Each thread only waits for a child."""

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "gemmtune-compile")
        self._futures: dict[str, Future[Cubin]] = {}
        self._lock = Lock()

    def find(self, key: str) -> Future[Cubin] | None:
        return self._futures.get(key)

    def submit(self, key: str, program: nvrtc.Program) -> Future[Cubin]:
        with self._lock:
            future = self.find(key)
            if future is None:
                future = self._threads.submit(_build, key, program, nvrtc.compile_in_child)
                self._futures[key] = future
                future.add_done_callback(lambda _: self._futures.pop(key))
            return future


_background = _Background()
