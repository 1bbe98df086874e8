"""What SGLang's options mean for the plug-in. Not every release has all that are named here."""

from collections.abc import Iterable
from typing import Any

from sglang.srt.runtime_context import get_exec, get_schedule

from gemmtune._engines.servers import refuse
from gemmtune._engines.takeover import Batches

_REFUSED = (
    "enable_memory_saver",
    "elastic_ep_backend",  # A rank that joins later would wait for results.
    "checkpoint_engine_wait_weights_before_ready",
    "remote_instance_weight_loader_start_seed_via_transfer_engine",
)
_LEAVE_ALL = {
    "LoRA adapters wrap it": ("enable_lora", "lora_paths"),
    "weights are offloaded": ("cpu_offload_gb", "offload_group_size", "enable_paged_experts"),
    "results must not depend on the batch": (
        "enable_deterministic_inference",
        "rl_on_policy_target",
    ),
    "other kernels read its weight": (
        "torchao_config",
        "enable_layernorm_sp",
        "enable_nvidia_megakernel",
    ),
    "it runs on a part of the GPU": ("enable_pdmux",),
    "its weight is loaded elsewhere, or later": ("weight_cache_mode", "startup_weight_load_mode"),
    "its tokens or weights travel between ranks": (
        "enable_dp_attention",
        "attn_dp_size",
        "dwdp_size",
        "dense_dwdp_size",
        "shared_experts_dwdp_size",
    ),
}
_PLAIN_LOADERS = ("auto", "safetensors", "fastsafetensors", "pt", "npcache", "mistral", "dummy")
_OFF: tuple[object, ...] = (None, False, -1, "", "off", "serial", [])
_USUAL_REQUESTS = 512


def check(arguments: Any) -> None:
    if option := _first_that_is_on(arguments, _REFUSED):
        refuse(option)


def reason_to_leave_all(arguments: Any) -> str | None:
    if arguments.load_format not in _PLAIN_LOADERS:
        return f"the {arguments.load_format} loader has no hook"
    for reason, names in _LEAVE_ALL.items():
        if option := _first_that_is_on(arguments, names):
            return f"{reason} ({option})"
    return None


def batches(arguments: Any) -> tuple[Batches, Batches]:
    """For the head, and for every other layer."""
    graphs, schedule = get_exec().graph.cuda_graph_config, get_schedule()
    each = arguments.speculative_num_draft_tokens or 1
    decoded = [requests * each for requests in graphs.decode.bs or ()]
    most_decoded = max([each * (schedule.max_running_requests or _USUAL_REQUESTS), *decoded])
    chunk = schedule.chunked_prefill_size or 0
    most = max(chunk if chunk > 0 else schedule.max_prefill_tokens, most_decoded)
    return Batches(decoded, most_decoded), Batches({*decoded, *(graphs.prefill.bs or ())}, most)


def _first_that_is_on(arguments: Any, names: Iterable[str]) -> str | None:
    """As the command line spells it."""
    for name in names:
        value = getattr(arguments, name, None)
        if value not in _OFF and not (name.endswith("dp_size") and value == 1):
            return "--" + name.replace("_", "-")
    return None
