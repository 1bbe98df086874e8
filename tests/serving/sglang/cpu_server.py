"""Drives a `cpu_worker.Launcher` in a process of its own.

It is forked from one that has imported SGLang, so each starts clean within a few seconds.
"""

import multiprocessing
import pickle
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.serving.sglang.cpu_worker"])
_launcher = None


class Ended(Exception):
    """The server has stopped. The message is the end of its log."""


def _become(*arguments):
    from tests.serving.sglang.cpu_worker import Launcher

    global _launcher
    _launcher = Launcher(*arguments)


def _call(method, arguments, options):
    return getattr(_launcher, method)(*arguments, **options)


class CpuServer:
    """Has the methods of `Launcher`, and those of `Rank`, to which the first rank answers."""

    def __init__(self, scratch, environment, card):
        self._scratch, self._ranks = scratch, 0
        self._process = ProcessPoolExecutor(1, _FORKS)
        self._process.submit(_become, scratch, environment, card).result()

    def start(self, folder, **options):
        self._ranks = options.get("tp_size", 1) * options.get("pp_size", 1)
        self._in_launcher("start", folder, **options)

    def on_every_rank(self, question):
        paths = [self._scratch / f"{rank}.answer" for rank in range(self._ranks)]
        for path in paths:
            path.unlink(missing_ok=True)
        self._in_launcher("call", "collective_rpc", question)
        while not all(path.exists() for path in paths):  # Only the first is waited for.
            time.sleep(0.01)
        return [pickle.loads(path.read_bytes()) for path in paths]

    def log(self):
        return (self._scratch / "log").read_text(errors="replace")

    def __getattr__(self, method):
        if method in ("call", "patch", "serve"):
            return lambda *arguments, **options: self._in_launcher(method, *arguments, **options)
        return lambda: self.on_every_rank(method)[0]

    def _in_launcher(self, method, *arguments, **options):
        try:
            return self._process.submit(_call, method, arguments, options).result()
        except BrokenExecutor:
            raise Ended(self.log()[-5000:]) from None

    def close(self):
        """SGLang's processes end when the one that started them does."""
        for process in self._process._processes.values():
            process.kill()
        self._process.shutdown()
