"""The plug-in's hooks on SGLang's model runner."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.distributed.parallel_state import get_world_group
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.weight_exporter import WeightExporter
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import loader
from torch import nn

from gemmtune._engines.results import Ranks, Results, agreed_results
from gemmtune._engines.servers import SGLANG, refusal, refuse
from gemmtune._engines.takeover import DRAFTER, Takeover
from gemmtune.sglang import _options
from gemmtune.sglang._layers import take_layers
from gemmtune_kernels.runtime import devices

_log = logging.getLogger("sglang.gemmtune")

_DECLINED = {
    WeightUpdater: [f"update_weights_from_{x}" for x in ("disk", "distributed", "tensor", "ipc")],
    WeightExporter: ["send_weights_to_remote_instance"],
}
"""These tell their caller of a failure, where an exception would end the server."""
_REFUSED = {
    WeightExporter: ["save_remote_model", "save_sharded_model"],
    ModelRunner: ["check_weights"],
}


def attach() -> None:
    load_model = ModelRunner.load_model

    @wraps(load_model)
    def load_and_take(runner: Any) -> None:
        if runner.is_draft_worker:
            load_model(runner)
        else:
            _load_model(runner, load_model)

    ModelRunner.load_model = load_and_take


def _load_model(runner: Any, load_model: Callable[[Any], None]) -> None:
    """SGLang loads and shards the model. We step in before it repacks, and before any capture."""
    arguments, ordinal = runner.server_args, devices.current_ordinal()
    with SGLANG.expected_hooks():
        _options.check(arguments)
        objection = _options.reason_to_leave_all(arguments)
        takeover = Takeover(SGLANG, _results(ordinal), ordinal)

    def take(model: nn.Module) -> None:
        with SGLANG.expected_hooks(), torch.no_grad():
            take_layers(takeover, model, runner, objection)

    with nullcontext() if objection else _once_filled(take):
        load_model(runner)
    if not (takeover.report.taken or takeover.report.left):
        objection = objection or f"the {type(runner.loader).__name__} has no hook"
        take(runner.model)
    if arguments.speculative_draft_model_path:
        takeover.report.left[f"{DRAFTER}*"] = "SGLang rearranges a drafter after loading it"
    if takeover.report.taken:
        _protect_weights(runner.model)

    table = takeover.finish()
    takeover.report_use(arguments.served_model_name or arguments.model_path)
    if get_world_group().is_first_rank:
        _log.info("%s", table)


@contextmanager
def _once_filled(take: Callable[[nn.Module], None]) -> Iterator[None]:
    """Calls `take` when the model has its weights, be they a checkpoint's or dummy ones."""
    with SGLANG.expected_hooks():
        build, fill_with_dummies = loader._initialize_model, loader.initialize_dummy_weights

    def fill_and_take(fill: Any, model: nn.Module, *arguments: Any) -> Any:
        del model.load_weights  # Ours, which hid the class's.
        loaded = fill(model, *arguments)
        take(model)
        return loaded

    def build_and_watch(*arguments: Any, **options: Any) -> Any:
        model = build(*arguments, **options)
        model.load_weights = partial(fill_and_take, type(model).load_weights, model)
        return model

    dummies = partial(fill_and_take, fill_with_dummies)
    with patch.multiple(
        loader, _initialize_model=build_and_watch, initialize_dummy_weights=dummies
    ):
        yield


def _protect_weights(model: Any) -> None:
    """They are no longer as SGLang laid them out, and our launches assume that none changes."""
    model.load_weights = partial(refuse, "weight updates")
    model._derived_weight_cache_error = refusal("weight updates")  # Later releases ask for this.
    for stand_in, methods in ((_decline, _DECLINED), (refuse, _REFUSED)):
        for owner, names in methods.items():
            for name in names:
                setattr(owner, name, staticmethod(partial(stand_in, name)))


def _decline(feature: str, *_: Any, **__: Any) -> tuple[bool, str]:
    return False, refusal(feature)


@cache
def _results(ordinal: int) -> Results:
    world = get_world_group()
    ranks = Ranks(world.is_first_rank, world.broadcast_object)
    return agreed_results(devices.gpu_info(ordinal).device_class, ranks)
