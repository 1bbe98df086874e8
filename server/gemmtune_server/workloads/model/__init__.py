"""The GEMMs that one GPU runs to serve a Hugging Face model."""

from gemmtune_server.workloads.model.config import is_config
from gemmtune_server.workloads.model.problems import read_model

__all__ = ["is_config", "read_model"]
