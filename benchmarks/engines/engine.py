"""An engine's process, from both ends: the benchmark's handle on it, and the loop that it runs."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.engines.figures import Facts, Figures, Round

ROOT = Path(__file__).parents[2]


class Engine:
    """Runs `python -m MODULE`, in a process group of its own so that all of it can be paused."""

    def __init__(
        self, module: str, arguments: Mapping[str, Any], environment: Mapping[str, str], log: Path
    ) -> None:
        self.figures = Figures()
        self._log = log
        self._connection, theirs = Pipe()
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
            self._connection.send(dict(arguments))
        self._began = time.monotonic()
        self._paused_at: float | None = None
        self._paused_s = 0.0

    @property
    def starting(self) -> bool:
        return not (self.figures.facts or self.figures.failure)

    @property
    def ready(self) -> bool:
        return bool(self.figures.facts) and not self.figures.failure

    @property
    def running_s(self) -> float:
        """Since it began, without its pauses."""
        return (self._paused_at or time.monotonic()) - self._began - self._paused_s

    def check_start(self) -> None:
        """Take any news from an engine that is starting, without waiting for it."""
        while self.starting and (news := self._receive(0)) is not None:
            if isinstance(news, Facts):
                self.figures.facts = news
            else:
                self.figures.start_s = self.running_s

    def take_turn(self, limit_s: float) -> None:
        with suppress(OSError):  # If it has died, receiving says how.
            self._connection.send("measure")
        if (samples := self._receive(limit_s)) is not None:
            self.figures.add(samples)
        elif not self.figures.failure:
            self.fail(f"its turn took more than {limit_s:g} s")

    def pause(self) -> None:
        if self._paused_at is None:
            self._signal(signal.SIGSTOP)
            self._paused_at = time.monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._signal(signal.SIGCONT)
            self._paused_s += time.monotonic() - self._paused_at
            self._paused_at = None

    def fail(self, reason: str) -> None:
        self.close()
        lines = self._log.read_text(errors="replace").strip().split("\n")
        errors = [line for line in lines if "Error: " in line]  # Warnings follow them at exit.
        self.figures.failure = f"{reason}; {self._log} says: {(errors or lines)[-1][:300]}"

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._connection.close()

    def _receive(self, limit_s: float) -> Any:
        try:
            return self._connection.recv() if self._connection.poll(limit_s) else None
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):  # Let it finish its traceback.
                self._process.wait(2)
            self.fail("it ended")
            return None

    def _signal(self, number: signal.Signals) -> None:
        if not self._connection.closed:  # After that, its id may be another's.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


class Benchmark:
    """The other end, in the engine's process."""

    def __init__(self) -> None:
        self._connection = Connection(int(sys.argv[1]))
        self.arguments: dict[str, Any] = self._connection.recv()

    def announce_loaded(self) -> None:
        """Start-up ends here. The warming up that follows is the benchmark's own."""
        self._connection.send("loaded")

    def take_turns(self, facts: Facts, measure: Callable[[], Round]) -> None:
        """Returns if the benchmark goes away."""
        self._connection.send(facts)
        with suppress(EOFError):
            while self._connection.recv():
                self._connection.send(measure())
