"""Starts an engine's module in a process of its own."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

LIMIT_S = int(os.environ.get("GEMMTUNE_TEST_ENGINE_LIMIT_S", 300))
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    # Stock then takes CUTLASS and Triton for FP8 blocks, which need no minutes of nvcc.
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


class Engine:
    def __init__(self, module, model, scratch, ours, mode):
        self._log, self._answers = scratch / "log", scratch / "answers.json"
        own = {"GEMMTUNE_ENABLE": str(int(ours)), "VLLM_CACHE_ROOT": str(scratch / "cache")}
        self._deadline = time.monotonic() + LIMIT_S
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, model.folder, self._answers, mode],
                cwd=Path(__file__).parents[2],
                env=os.environ | _ENVIRONMENT | own,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def stop(self):
        self._process.kill()
        self._process.wait()

    def answers(self):
        try:
            failure = self._process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._process.terminate()
            failure = f"{self._process.wait(10)}, since it took over {LIMIT_S} s"
        if failure:
            lines = self.log().splitlines()
            end = "\n".join(line[:200] for line in lines[-40:])
            pytest.fail(f"the engine ended with {failure}. {self._log}:\n{end}", pytrace=False)
        return json.loads(self._answers.read_text())

    def log(self):
        return self._log.read_text(errors="replace")

    def table(self):
        """Ours, from the log, or None."""
        found = re.search(r"gemmtune \S+ on .*?ready in [\d.]+ s", self.log(), re.DOTALL)
        return found and re.sub(r"(?m)^.*?\[\w+\.py:\d+\] ", "", found[0])
