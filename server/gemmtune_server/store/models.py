"""Models: the names and counts of the layers that make up one step."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa

from gemmtune_kernels.problem.problem import Problem
from gemmtune_server.store import revisions
from gemmtune_server.store.clock import now
from gemmtune_server.store.schema import layers, models

MAX_SERVED_MODELS = 256
"""Of those that were never tuned, since the read token is enough to report one."""


class Use(StrEnum):
    """How the database comes to know a model. The value is the column that says when."""

    TUNED = "tuned_at"
    SERVED = "served_at"


class StoredLayer(NamedTuple):
    name: str
    launches: int
    """In one step."""
    problem_key: str
    rows_per_token: int
    expert_ranks: int = 1

    @property
    def one_token(self) -> Problem:
        return Problem.from_key(self.problem_key, self.rows_per_token)


class StoredModel(NamedTuple):
    id: int
    name: str
    tuned_at: float | None
    served_at: float | None
    layers: list[StoredLayer]


def add_model(connection: sa.Connection, name: str, listed: Iterable[StoredLayer], use: Use) -> int:
    """Its id. Only the same name with the same layers is the same model, so none is overwritten."""
    counts = Counter[StoredLayer]()
    for layer in listed:
        counts[layer._replace(launches=0)] += layer.launches
    merged = [layer._replace(launches=launches) for layer, launches in counts.items()]
    digest = hashlib.sha256(repr((name, sorted(map(tuple, merged)))).encode()).digest()

    revisions.lock(connection)  # The ranks of a deployment report one model at once.
    stamp = {use.value: now(connection)}
    known = models.update().where(models.c.digest == digest).values(stamp)
    model_id: int | None = connection.scalar(known.returning(models.c.id))
    if model_id is None:
        new = models.insert().values(digest=digest, name=name, **stamp)
        model_id = int(connection.execute(new.returning(models.c.id)).scalar_one())
        rows = [
            {"model_id": model_id, "position": position, **layer._asdict()}
            for position, layer in enumerate(merged)
        ]
        connection.execute(layers.insert(), rows)
        _drop_surplus(connection)
    return model_id


def find_models(
    connection: sa.Connection, *, before_id: int | None = None, limit: int
) -> list[StoredModel]:
    """Newest first."""
    query = sa.select(models).order_by(models.c.id.desc()).limit(limit)
    if before_id is not None:
        query = query.where(models.c.id < before_id)
    return _with_layers(connection, query)


def find_model(connection: sa.Connection, model_id: int) -> StoredModel | None:
    found = _with_layers(connection, sa.select(models).where(models.c.id == model_id))
    return found[0] if found else None


def _with_layers(
    connection: sa.Connection, query: sa.Select[*tuple[Any, ...]]
) -> list[StoredModel]:
    rows = connection.execute(query).all()
    theirs = sa.select(layers.c.model_id, *layers.c[StoredLayer._fields]).where(
        layers.c.model_id.in_([row.id for row in rows])
    )
    by_model = defaultdict(list)
    for model_id, *fields in connection.execute(theirs.order_by(layers.c.position)):
        by_model[model_id].append(StoredLayer(*fields))
    return [StoredModel(r.id, r.name, r.tuned_at, r.served_at, by_model[r.id]) for r in rows]


def _drop_surplus(connection: sa.Connection) -> None:
    """Those that were reported longest ago give way."""
    untuned = sa.select(models.c.id).where(models.c.tuned_at.is_(None))
    newest_first = untuned.order_by(models.c.served_at.desc(), models.c.id.desc())
    surplus = connection.scalars(newest_first.offset(MAX_SERVED_MODELS)).all()
    connection.execute(layers.delete().where(layers.c.model_id.in_(surplus)))
    connection.execute(models.delete().where(models.c.id.in_(surplus)))
