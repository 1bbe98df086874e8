"""The GPU on which a server without one runs our launches, and its memory."""

import gc

import torch

from gemmtune_kernels.backends.families import cost
from gemmtune_kernels.values.device import CATALOGUE
from tests.client.fake_gpu import FakeGpu


class ServingGpu(FakeGpu):
    """It compiles at once, and every format counts as tuned."""

    def __init__(self, patches, card):
        super().__init__(patches)
        self.device = CATALOGUE[card]
        patches.setattr(cost, "is_fitted", lambda problem: True)

    def _compile_later(self, *kernel):
        compiled = super()._compile_later(*kernel)
        self.finish_compiling()
        return compiled


def live_bytes():
    """Of every tensor in the process, whoever holds it."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
