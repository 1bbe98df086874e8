"""The RPCs that store and list models."""

from collections.abc import Sequence
from contextlib import suppress

from gemmtune.protocol import wire
from gemmtune.protocol.limits import MAX_MODEL_GPUS, MAX_MODEL_LAYERS
from gemmtune.v1 import tuner_pb2 as pb
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_server.api.errors import InvalidRequest
from gemmtune_server.api.limits import Page, check_count, checked_short_text
from gemmtune_server.store import models
from gemmtune_server.store.database import Database
from gemmtune_server.store.models import StoredLayer, StoredModel, Use

MAX_LAUNCHES_PER_LAYER = 1_000_000
MAX_ROWS_PER_TOKEN = 1024
_MAX_PAGE_SIZE = 20
"""So many of the largest models stay well within gRPC's usual limit on a message."""


class ModelRpcs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_model(self, request: pb.AddModelRequest) -> pb.AddModelResponse:
        return pb.AddModelResponse(id=self._store(request.name, request.layers, Use.TUNED))

    def report_model(self, request: pb.ReportModelRequest) -> pb.ReportModelResponse:
        return pb.ReportModelResponse(id=self._store(request.name, request.layers, Use.SERVED))

    def list_models(self, request: pb.ListModelsRequest) -> pb.ListModelsResponse:
        page = Page.of(request)
        page = page._replace(size=min(page.size, _MAX_PAGE_SIZE))
        with self._database.read() as connection:
            found = models.find_models(connection, before_id=page.cursor, limit=page.size)
        response = pb.ListModelsResponse(next_page_token=page.next_token([m.id for m in found]))
        for model in found:
            with suppress(InvalidProblem):  # Only another release can read its layers.
                response.models.append(_encoded(model))
        return response

    def _store(self, name: str, layers: Sequence[pb.ModelLayer], use: Use) -> int:
        check_count("layers", layers, MAX_MODEL_LAYERS)
        name = checked_short_text("a model's name", name).strip()
        if not (name and layers):
            raise InvalidRequest("a model needs a name and at least one layer")
        decoded = list(map(_decoded, layers))
        with self._database.write() as connection:
            return models.add_model(connection, name, decoded, use)


def _decoded(layer: pb.ModelLayer) -> StoredLayer:
    name = checked_short_text("a layer's name", layer.name)
    problem = wire.decode_problem(layer.one_token)
    if not 1 <= layer.count <= MAX_LAUNCHES_PER_LAYER:
        raise InvalidRequest(
            f"the count of layer {name!r} must be from 1 to {MAX_LAUNCHES_PER_LAYER:,}, "
            f"not {layer.count:,}"
        )
    if problem.empty or not problem.k or problem.m > MAX_ROWS_PER_TOKEN:
        raise InvalidRequest(
            f"layer {name!r} must multiply something, and take at most {MAX_ROWS_PER_TOKEN:,} "
            f"rows for one token: it is {problem}"
        )
    expert_ranks, most_ranks = layer.expert_ranks or 1, MAX_MODEL_GPUS if problem.groups else 1
    if not 1 <= expert_ranks <= most_ranks:
        raise InvalidRequest(
            f"the expert_ranks of layer {name!r} must be from 1 to {MAX_MODEL_GPUS:,} for "
            f"experts, and otherwise 1, not {expert_ranks:,}"
        )
    return StoredLayer(name, layer.count, problem.key, problem.m, expert_ranks)


def _encoded(model: StoredModel) -> pb.Model:
    layers = (
        pb.ModelLayer(
            name=layer.name,
            count=layer.launches,
            one_token=wire.encode_problem(layer.one_token),
            expert_ranks=layer.expert_ranks,
        )
        for layer in model.layers
    )
    message = pb.Model(id=model.id, name=model.name, layers=layers)
    if model.tuned_at:
        message.tune_time.FromNanoseconds(int(model.tuned_at * 1e9))
    if model.served_at:
        message.serve_time.FromNanoseconds(int(model.served_at * 1e9))
    return message
