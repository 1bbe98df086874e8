"""Marks for tests that not every release of vLLM can run."""

from importlib import metadata

import pytest

from gemmtune._engines.servers import VLLM

IS_OLDEST = metadata.version("vllm") == VLLM.versions[0]
only_in_oldest = pytest.mark.skipif(
    not IS_OLDEST,
    reason="later releases lack activation order, and the model runner that can run on a CPU",
)
not_in_oldest = pytest.mark.skipif(IS_OLDEST, reason="only later releases have it")
