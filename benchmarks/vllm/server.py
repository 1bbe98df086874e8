"""The engines of vLLM that are compared, and their options."""

from typing import Any

from benchmarks.engines import cases
from benchmarks.engines.cases import BATCHES, PREFILL_TOKENS, STOCK, Case
from benchmarks.engines.server import Server, Start


def all_cases(layers: int, expert_layers: int) -> dict[str, Case]:
    return cases.all_cases(layers, expert_layers, {"w4a16": {STOCK: "Machete", "marlin": "Marlin"}})


def _arguments(start: Start) -> dict[str, Any]:
    """As `vllm.LLM` takes them."""
    return {
        "model": str(start.model),
        "load_format": "dummy",
        "worker_extension_cls": "benchmarks.vllm.loader.RandomWeights",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,  # Every round repeats the same prompts.
        "max_model_len": PREFILL_TOKENS + 64,
        "max_num_batched_tokens": PREFILL_TOKENS,
        "max_num_seqs": max(BATCHES),
        "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
        "linear_backend": "marlin" if start.side == "marlin" else "auto",
        # Given a cache's size, vLLM only checks that this fraction is free, so engines can share.
        "kv_cache_memory_bytes": start.case.cache_bytes(start.cache_tokens),
        "gpu_memory_utilization": 0.01,
    }


def _environment(start: Start) -> dict[str, str]:
    return {
        "VLLM_CACHE_ROOT": str(start.compile_cache),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1" if start.serving else "0",
    }


def _usable_bytes(gpu_bytes: int) -> float:
    return 0.92 * gpu_bytes


VLLM = Server(
    "vLLM",
    "vllm.general_plugins",
    all_cases,
    _arguments,
    _environment,
    _usable_bytes,
    can_serve=True,
)
