"""NVRTC, in this process or in a child.

Threads take turns for part of each compilation, so children scale further. They also keep the
compiler's memory out of a long-lived process.
"""

import ctypes
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from io import BufferedReader, FileIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Literal, NamedTuple

from gemmtune_kernels.runtime.cubin import Cubin
from gemmtune_kernels.values.errors import CompileError

OLDEST_RELEASE = (12, 9)
"""12.8 serialises the wgmma instructions of most Hopper kernels."""


class Refusal(CompileError):
    """The fault is the program's, so trying again would change nothing."""


class Program(NamedTuple):
    files: Sequence[tuple[str, str]]
    """Names and texts: the main file, then its headers."""
    options: Sequence[str]


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        _, *release = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise CompileError(
            "NVRTC is missing: install gemmtune[cuda12] or gemmtune[cuda13]"
        ) from error
    if tuple(release) < OLDEST_RELEASE:
        raise CompileError(
            "this process has loaded NVRTC {}.{}, and gemmtune needs {}.{} or later: install "
            "gemmtune[cuda12] or [cuda13], and a PyTorch built for as new a CUDA if you use "
            "one".format(*release, *OLDEST_RELEASE)
        )
    return nvrtc


@cache
def version() -> str:
    """Such as 12.9.86. Builds of one release differ, and only their PTX names the build."""
    ptx, _ = _compile(Program([("empty.cu", "")], ()), "PTX")
    return str(re.findall(r"V(\d+\.\d+\.\d+)", ptx.decode())[0])


def compile_here(program: Program) -> Cubin:
    return Cubin(*_compile(program, "CUBIN"))


def _compile(program: Program, output: Literal["CUBIN", "PTX"]) -> tuple[bytes, str]:
    nvrtc = _bindings()
    names, texts = ([part.encode() for part in parts] for parts in zip(*program.files, strict=True))
    # Its own cache starts the driver, and drops the report.
    options = [option.encode() for option in (*program.options, "--no-cache")]

    _, handle = nvrtc.nvrtcCreateProgram(texts[0], names[0], len(names) - 1, texts[1:], names[1:])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = _fetch(handle, "ProgramLog").replace(b"\0", b"").decode(errors="replace").strip()
        if status:
            _, major, minor = nvrtc.nvrtcVersion()
            raise Refusal(f"NVRTC {major}.{minor} refused {program.files[0][0]}: {log}")
        return _fetch(handle, output), log
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _fetch(handle: Any, what: str) -> bytes:
    content = bytearray(getattr(_bindings(), f"nvrtcGet{what}Size")(handle)[1])
    getattr(_bindings(), f"nvrtcGet{what}")(handle, content)
    return bytes(content)


class ChildCompiler:
    """Its process starts with the first program and stays for more, as starting takes a while."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._stderr: IO[bytes] | None = None

    def compile(self, program: Program) -> Cubin:
        child = self._child or self._start()
        assert child.stdin and child.stdout
        try:
            pickle.dump(tuple(program), child.stdin)
            child.stdin.flush()
            outcome: Cubin | str = pickle.load(child.stdout)
        except Exception as error:  # Unpickling a stray line can raise almost anything.
            reason = self.end() or f"the compiler ended with status {child.returncode}"
            raise CompileError(reason) from error
        if isinstance(outcome, str):
            raise Refusal(outcome)
        return outcome

    def end(self) -> str:
        """Returns what the process wrote to stderr."""
        if not (self._child and self._stderr):
            return ""
        self._child.kill()  # A fork of this process may be holding its input open.
        self._child.communicate()
        self._child = None
        with self._stderr as stderr:
            stderr.seek(0)
            return stderr.read().decode(errors="replace").strip()

    def _start(self) -> subprocess.Popen[bytes]:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._stderr = TemporaryFile()  # noqa: SIM115 (a pipe would fill up, unread)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, load_nvidia_dynamic_lib("nvrtc").abs_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,  # A Ctrl-C must not pass for a kernel that does not compile.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        return self._child


def _serve_parent(library: Path) -> None:
    """Compile with the parent's copy of NVRTC, which need not be the first on the path."""
    for path in (*library.parent.glob("libnvrtc-builtins.so.*"), library):
        ctypes.CDLL(str(path))
    requests, replies = BufferedReader(FileIO(0)), sys.stdout.buffer
    while requests.peek():
        try:
            pickle.dump(compile_here(Program(*pickle.load(requests))), replies)
        except Refusal as refusal:
            pickle.dump(str(refusal), replies)
        replies.flush()


if __name__ == "__main__":
    _serve_parent(Path(sys.argv[1]))
