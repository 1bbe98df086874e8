"""A whole SGLang on fake H100s, which computes our launches on the CPU."""

import gc
import multiprocessing
import os
import pickle
import sys

import pytest
import torch

from tests.serving.sglang import cpu_kernels  # noqa: F401

# isort: split
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.models import registry  # noqa: F401

from tests.serving.judging import owners
from tests.serving.serving_gpu import ServingGpu, live_bytes
from tests.serving.sglang import engine


def fork_ranks():
    """Rather than spawn them, so that they have this process's fakes."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    # The memory saver's library needs a real driver.
    os.register_at_fork(after_in_child=lambda: os.environ.pop("LD_PRELOAD", None))


class Launcher:
    """The process that starts the ranks."""

    def __init__(self, scratch, environment, card):
        os.environ.update(environment)
        log = os.open(scratch / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1), os.dup2(log, 2)
        self._patches = pytest.MonkeyPatch()
        gpu = ServingGpu(self._patches, card)
        fork_ranks()

        handle = Scheduler.handle_rpc_request

        def answer(scheduler, request):
            if not hasattr(Rank, request.method):
                return handle(scheduler, request)
            rank = Rank(scheduler.tp_worker.model_runner, gpu)
            path = scratch / f"{rank.number}.new"
            path.write_bytes(pickle.dumps(getattr(rank, request.method)()))
            path.rename(path.with_suffix(".answer"))
            return RpcReqOutput(success=True, message="")

        Scheduler.handle_rpc_request = answer

    def patch(self, how, *arguments):
        getattr(self._patches, how)(*arguments)

    def start(self, folder, **options):
        self._engine = Engine(
            model_path=str(folder), **engine.OPTIONS | engine.ON_THE_CPU | options
        )

    def serve(self, requests):
        return {"sequences": engine.sequences(self._engine, requests)}

    def call(self, method, *arguments, **options):
        return getattr(self._engine, method)(*arguments, **options)


class Rank:
    """What a test may ask of a scheduler's process."""

    def __init__(self, runner, gpu):
        self.number = torch.distributed.get_rank()
        self._runner, self._model, self._gpu = runner, runner.model, gpu

    def owners(self):
        return owners(self._model, LinearBase | FusedMoE)

    def separate_gates(self):
        modules = self._model.named_modules(remove_duplicate=False)
        return [name for name, each in modules if isinstance(each, SiluAndMul | GeluAndMul)]

    def routers_formats(self):
        """Of their outputs on a GPU. On the CPU there is only one."""
        routers = (each for each in self._model.modules() if isinstance(each, TopK))
        return {getattr(router.topk_config.output_format, "name", None) for router in routers}

    def launched(self):
        return [launch.problem for launch in self._gpu.launches]

    def kernels_waited_for(self):
        return len(self._gpu.waited_for)

    def weight_bytes(self):
        """Of every tensor in the process, but for the KV cache and the model's tables."""
        pool = self._runner.token_to_kv_pool
        tables = {each.data_ptr(): each.nbytes for each in self._model.buffers()}
        return live_bytes() - sum(pool.get_kv_size_bytes()) - sum(tables.values())

    def imported(self):
        return set(sys.modules)


gc.freeze()  # Collections need not walk through all that SGLang imports.
