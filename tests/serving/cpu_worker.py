"""One rank of vLLM on a fake H100, which computes our launches on the CPU."""

import gc
import logging
import os
import sys

import pytest
import torch

from tests.serving import fake_h100  # noqa: F401

# isort: split
from vllm.compilation.counter import compilation_counter
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    get_and_maybe_dequant_weights,
    kFp8StaticTensorSym,
)
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tests.serving import cpu_kernels, engine
from tests.serving.judging import owners
from tests.serving.serving_gpu import ServingGpu, live_bytes

_OPTIONS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
}


class Rank:
    def __init__(self, rank, rendezvous, environment, card):
        os.environ.update(environment)
        self._rank, self._rendezvous = rank, rendezvous
        self._patches = pytest.MonkeyPatch()
        self._gpu = ServingGpu(self._patches, card)
        self._log = []
        # Not as a handler, which vLLM drops when it configures its logging.
        logging.getLogger("vllm.gemmtune").addFilter(lambda record: not self._log.append(record))

    def remove(self, dotted_name):
        self._patches.delattr(dotted_name)

    def move(self, dotted_name, module):
        """Make a class seem to have been written in another module."""
        self._patches.setattr(f"{dotted_name}.__module__", module)

    def start(self, folder, **options):
        """As vLLM's executors do, as far as the weights being loaded."""
        self._config = config = EngineArgs(str(folder), **_OPTIONS | options).create_engine_config()
        place = {"rank": self._rank, "local_rank": self._rank}
        arguments = {"vllm_config": config, "distributed_init_method": self._rendezvous, **place}
        self._worker = WorkerWrapperBase(self._rank)
        self._worker.init_worker([arguments] * config.parallel_config.world_size)
        self._worker.init_device()
        self._bytes_before = live_bytes()
        self._worker.load_model()
        self._model = self._worker.get_model()
        self._gpu.waited_for.clear()

    def serve(self, folder):
        """In a whole engine, with a scheduler and a KV cache, in place of `start`."""
        cpu_kernels.add_those_of_an_engine()
        return engine.serve(folder, compiled=False)

    def call(self, method, **options):
        with set_current_vllm_config(self._config):
            return getattr(self._worker, method)(**options)

    @torch.inference_mode()
    def logprobs(self, tokens):
        inputs = {"input_ids": torch.tensor(tokens), "positions": torch.arange(len(tokens))}
        with set_forward_context(None, self._config, num_tokens=len(tokens)):
            hidden = self._model(**inputs, intermediate_tensors=None, inputs_embeds=None)
        logits = self._model.compute_logits(hidden)
        return None if logits is None else logits.float().log_softmax(-1).numpy()

    @torch.inference_mode()
    def multiply_both_ways(self, name):
        """A layer's output for 16-bit tokens, and for those that a kernel before made FP8."""
        layer = self._model.get_submodule(name)
        x = torch.randn(3, 2, layer.input_size, generator=torch.manual_seed(0)).bfloat16()
        codes = (x.float() / layer.input_scale).to(torch.float8_e4m3fn)
        tokens = QuantizedActivation(
            codes, layer.input_scale, x.dtype, x.shape, kFp8StaticTensorSym
        )
        return [layer.quant_method.apply(layer, each).float().numpy() for each in (x, tokens)]

    def weight_as_vllm_reads_it(self, name):
        layer = self._model.get_submodule(name)
        return get_and_maybe_dequant_weights(layer).numpy()

    def log(self):
        return "\n".join(record.getMessage() for record in self._log)

    def owners(self):
        return owners(self._model, LinearBase | RoutedExperts)

    def separate_gates(self):
        modules = self._model.named_modules(remove_duplicate=False)
        return [name for name, each in modules if type(each) is SiluAndMul]

    def launched(self):
        return [launch.problem for launch in self._gpu.launches]

    def kernels_waited_for(self):
        return len(self._gpu.waited_for)

    def loaded_bytes(self):
        return live_bytes() - self._bytes_before

    def graphs_traced(self):
        return compilation_counter.num_graphs_seen

    def compile_cache(self):
        return self._config.compilation_config.cache_dir

    def imported(self):
        return set(sys.modules)


gc.freeze()  # Collections need not walk through all that vLLM imports.
