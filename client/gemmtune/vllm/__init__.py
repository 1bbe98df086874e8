"""The vLLM plug-in. `GEMMTUNE_ENABLE=1` switches it on; nothing here is called by hand."""

from functools import wraps
from typing import Any

from gemmtune._engines.servers import VLLM


def install() -> None:
    """vLLM calls this in every process. Only a worker goes on to import its model code."""
    with VLLM.expected_hooks():
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        init_device = WorkerWrapperBase.init_device

    @wraps(init_device)
    def init_device_and_attach(wrapper: Any) -> None:
        with VLLM.expected_hooks():
            from gemmtune.vllm._worker import attach

            attach(wrapper.worker)
        init_device(wrapper)

    WorkerWrapperBase.init_device = init_device_and_attach
