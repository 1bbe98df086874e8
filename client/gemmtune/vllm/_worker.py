"""The plug-in's hooks on one of vLLM's workers."""

from functools import cache, partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader import base_loader

from gemmtune._engines.results import Ranks, Results, agreed_results
from gemmtune._engines.servers import VLLM, refuse
from gemmtune._engines.takeover import DRAFTER, Takeover
from gemmtune.vllm._layers import take_layers
from gemmtune_kernels.runtime import devices

_log = init_logger("vllm.gemmtune")  # vLLM prints only its own loggers.

_NEED_STOCK_WEIGHTS = (
    "reload_weights",
    "reset_weights",
    "save_sharded_state",
    "save_tensorized_model",
)


def attach(worker: Any) -> None:
    config = worker.vllm_config
    if config.model_config.enable_sleep_mode:
        refuse("sleep mode")
    if config.weight_transfer_config is not None:
        refuse("weight transfer")
    if config.parallel_config.enable_elastic_ep:  # A rank that joins later would wait for results.
        refuse("elastic expert parallelism")
    if getattr(config, "model_share_config", None) is not None:
        refuse("model sharing")
    if not isinstance(config.additional_config, dict):
        refuse("an additional_config that is not a dict")
    worker.load_model = partial(_load_model, worker, worker.load_model)


def _load_model(worker: Any, load_model: Any, *arguments: Any, **options: Any) -> None:
    """vLLM loads and shards each model, a drafter too. We step in before it repacks them."""
    config, ordinal = worker.vllm_config, devices.current_ordinal()
    takeover = Takeover(VLLM, _results(ordinal), ordinal)
    with VLLM.expected_hooks():
        process_weights = base_loader.process_weights_after_loading
    prefixes = chain([""], repeat(DRAFTER))

    def take_and_process(model: nn.Module, *rest: Any) -> None:
        with VLLM.expected_hooks(), torch.no_grad():
            objection = _reason_to_leave_all(config)
            take_layers(takeover, model, next(prefixes), get_current_vllm_config(), objection)
        process_weights(model, *rest)

    base_loader.process_weights_after_loading = take_and_process
    try:
        load_model(*arguments, **options)
    finally:
        base_loader.process_weights_after_loading = process_weights

    if not (takeover.report.taken or takeover.report.left):
        takeover.report.left["all"] = f"the {config.load_config.load_format} loader has no hook"
    config.additional_config["gemmtune"] = takeover.digest()  # The compile cache's hash covers it.
    refused = _NEED_STOCK_WEIGHTS if _on_any_rank(bool(takeover.report.taken)) else ()
    for name in refused:
        setattr(worker, name, partial(refuse, name))
    table = takeover.finish(refused)
    takeover.report_use(config.model_config.served_model_name)
    if get_world_group().is_first_rank:
        _log.info("%s", table)


def _on_any_rank(is_so: bool) -> bool:
    """One stage of a pipeline may take no layer. It must not reload while the others refuse."""
    ranks = torch.tensor(int(is_so), device="cpu")
    torch.distributed.all_reduce(ranks, group=get_world_group().cpu_group)
    return bool(ranks)


@cache
def _results(ordinal: int) -> Results:
    world = get_world_group()
    ranks = Ranks(world.is_first_rank, world.broadcast_object)
    return agreed_results(devices.gpu_info(ordinal).device_class, ranks)


def _reason_to_leave_all(config: Any) -> str | None:
    offload = config.offload_config
    if config.lora_config is not None:
        return "LoRA adapters wrap it"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded to the CPU"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    return None
