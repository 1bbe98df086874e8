"""Puts plausible weights in place of vLLM's dummy ones, before anything repacks them."""

import torch
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from benchmarks.engines.weights import randomise


@register_model_loader("dummy")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        randomise(model)


class RandomWeights:
    """Named as a worker's extension, so that whichever process loads the model imports this."""
