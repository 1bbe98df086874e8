"""How a stored model fares on each device class."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from gemmtune.protocol.index import KernelIndex
from gemmtune_kernels.problem.buckets import bucket_m
from gemmtune_kernels.values.device import is_replay, parse_device
from gemmtune_kernels.values.errors import InfeasibleSpec, InvalidProblem
from gemmtune_server.dashboard.served import read_indexes
from gemmtune_server.estimates.cublas import in_16_bits
from gemmtune_server.estimates.step import USUAL_TOKENS, Step, estimate_step
from gemmtune_server.store.models import StoredModel
from gemmtune_server.store.schema import layers, models
from gemmtune_server.workloads import Model, ModelLayer

DEVICES_SHOWN = 8
MOST_COVERED_TOKENS = 512
"""Coverage is that of decoding, since how far prefill goes depends on the server."""
_LADDER = sorted({bucket_m(tokens) for tokens in range(1, 16385)})


@dataclass(frozen=True)
class ModelOnDevice:
    device: str
    tuned: int
    """How many of the problems that it `wanted`, a layer in each bucket of m, are no miss."""
    wanted: int
    steps: dict[int, Step]
    """By their tokens. Empty if there is an `objection`."""
    objection: str = ""


class Footprint(NamedTuple):
    """What tells apart the models of one name."""

    dtypes: list[str]
    weight_bytes: int
    """On each GPU."""


def model_on_devices(
    connection: sa.Connection, stored: StoredModel, device: str | None, tokens: int
) -> list[ModelOnDevice]:
    """On the class that is named, or else on each that has a result for it, replays last."""
    parts = (
        ModelLayer(each.name, each.launches, each.one_token, each.expert_ranks)
        for each in stored.layers
    )
    model = Model(stored.name, tuple(parts))
    own_keys = {layer.one_token.key for layer in model.layers}
    baseline_keys = {in_16_bits(layer.one_token).key for layer in model.layers}
    indexes = read_indexes(connection, own_keys | baseline_keys)
    if device:
        return [_on_device(model, indexes.get(device) or KernelIndex(parse_device(device)), tokens)]
    known = [
        index
        for _, index in sorted(indexes.items(), key=lambda item: (is_replay(item[0]), item[0]))
        if any(best.key in own_keys for best in index.contents().bests)
    ]
    return [_on_device(model, index, tokens) for index in known[:DEVICES_SHOWN]]


def footprint(stored: StoredModel) -> Footprint | None:
    """None if only another release can read its layers."""
    with suppress(InvalidProblem):
        counted = [(layer.launches, layer.one_token) for layer in stored.layers]
        sizes = (n * p.format.matrix_bytes(p.weight) * max(p.groups, 1) for n, p in counted)
        return Footprint(sorted({problem.dtype for _, problem in counted}), sum(sizes))
    return None


def model_names(connection: sa.Connection) -> list[str]:
    return sorted(connection.scalars(sa.select(models.c.name).distinct()))


def layer_names(
    connection: sa.Connection, keys: Collection[str], model: str | None = None
) -> dict[str, list[str]]:
    """By problem key. Unless a model is named, each layer's name follows that of its model."""
    query = sa.select(layers.c.problem_key, models.c.name, layers.c.name).join(models).distinct()
    query = query.where(layers.c.problem_key.in_(keys))
    if model:
        query = query.where(models.c.name == model)
    names = defaultdict(list)
    for key, owner, layer in sorted(map(tuple, connection.execute(query))):
        names[key].append(layer if model else f"{owner}: {layer}")
    return dict(names)


def _on_device(model: Model, index: KernelIndex, tokens: int) -> ModelOnDevice:
    covered = {count: sum(_are_covered(model.layers, count, index)) for count in _LADDER}
    decoding = [covered[count] for count in _LADDER if count <= MOST_COVERED_TOKENS]
    tuned, wanted = sum(decoding), len(decoding) * len(model.layers)
    counts = sorted({*USUAL_TOKENS, tokens, *filter(covered.get, _LADDER)})
    try:
        steps = {count: estimate_step(model, count, index) for count in counts}
    except (InfeasibleSpec, InvalidProblem) as error:
        return ModelOnDevice(index.device.name, tuned, wanted, {}, str(error))
    return ModelOnDevice(index.device.name, tuned, wanted, steps)


def _are_covered(parts: Iterable[ModelLayer], tokens: int, index: KernelIndex) -> Iterable[bool]:
    for layer in parts:
        key, m = layer.one_token.key, tokens * layer.one_token.m
        yield bool(index.pin(key, m) or index.bests(key, m) or index.bests(key, bucket_m(m)))
