"""The engines of SGLang that are compared, and their options."""

from typing import Any

from benchmarks.engines import cases
from benchmarks.engines.cases import BATCHES, PREFILL_TOKENS, STOCK, Case
from benchmarks.engines.server import Server, Start

_RIVALS = {"fp8-block": {STOCK: "its default", "triton": "its fall-back"}}
_RESERVED_BYTES = 10 << 30
"""For activations and graphs. On a card of over 60 GiB it keeps back at least this much."""


def all_cases(layers: int, expert_layers: int) -> dict[str, Case]:
    return cases.all_cases(layers, expert_layers, _RIVALS)


def _arguments(start: Start) -> dict[str, Any]:
    """As `sglang.Engine` takes them."""
    return {
        "model_path": str(start.model),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "fp8_gemm_runner_backend": "deep_gemm" if _runs_deepgemm(start) else "auto",
        "disable_radix_cache": True,  # Every round repeats the same prompts.
        "context_length": PREFILL_TOKENS + 64,
        "chunked_prefill_size": PREFILL_TOKENS,
        "max_running_requests": max(BATCHES),
        "cuda_graph_bs_decode": list(BATCHES),
        "disable_prefill_cuda_graph": True,  # A graph saves only host time, which is not counted.
        # The cache's size is then this many tokens, whatever other engines allocate meanwhile.
        "max_total_tokens": start.cache_tokens,
        "mem_fraction_static": 0.99,
        "sleep_on_idle": True,
        "log_level": "info",
    }


def _environment(start: Start) -> dict[str, str]:
    return {
        "SGLANG_CACHE_DIR": str(start.compile_cache),
        "SGLANG_ENABLE_JIT_DEEPGEMM": str(int(_runs_deepgemm(start))),
        "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # It would be compiled for every m.
    }


def _runs_deepgemm(start: Start) -> bool:
    """It is stock's default for blocks. Asked for by name, it cannot give way to another."""
    return start.case.format == "fp8-block" and start.side == STOCK


def _usable_bytes(gpu_bytes: int) -> float:
    return gpu_bytes - _RESERVED_BYTES


SGLANG = Server("SGLang", "sglang.srt.plugins", all_cases, _arguments, _environment, _usable_bytes)
