"""Results, the history of bests, pins and environments, and usage counts."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_IN_FORCE = sa.text("superseded_by IS NULL")
_FILTERS = "device_class, dtype, family, fingerprint"
_RESULT_INDEXES = {
    "results_by_problem": "problem_key, device_class, m",
    "results_by_device": "device_class, id, family, fingerprint, time_us, baseline_us",
    "results_by_age": f"created_at, id, {_FILTERS}, m, n, k",
    "results_by_shape": f"n, k, m, id, {_FILTERS}",
    "results_by_time": f"time_us, id, {_FILTERS}, m, n, k",
    "results_by_speedup": (
        f"coalesce(baseline_us / time_us, 1), id, {_FILTERS}, m, n, k, time_us, baseline_us"
    ),
}


def _required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _problem(**options: Any) -> list[sa.Column[Any]]:
    return [
        _required("device_class", sa.Text, **options),
        _required("problem_key", sa.Text, **options),
        _required("m", sa.Integer, **options),
    ]


def _change() -> list[sa.Column[Any]]:
    return [
        _required("revision", _ID, primary_key=True, autoincrement=False),
        sa.Column("superseded_by", sa.BigInteger),
        _required("created_at", sa.Double),
    ]


def _index_in_force(table: str, *columns: str) -> None:
    op.create_index(
        f"{table}_in_force",
        table,
        list(columns),
        unique=True,
        sqlite_where=_IN_FORCE,
        postgresql_where=_IN_FORCE,
    )


def upgrade() -> None:
    state = op.create_table(
        "state",
        _required("id", sa.Integer, primary_key=True, autoincrement=False),
        _required("epoch", sa.Text),
        _required("revision", sa.BigInteger),
        _required("oldest_revision", sa.BigInteger),
        _required("schema_version", sa.Text),
        _required("oldest_reader", sa.Text),
    )
    versions = {"schema_version": revision, "oldest_reader": revision}
    op.bulk_insert(state, [{"id": 1, "epoch": "", "revision": 0, "oldest_revision": 0, **versions}])

    op.create_table(
        "results",
        _required("id", _ID, primary_key=True),
        _required("digest", sa.LargeBinary, unique=True),
        *_problem(),
        _required("n", sa.Integer),
        _required("k", sa.Integer),
        _required("dtype", sa.Text),
        _required("environment", sa.Text),
        _required("family", sa.Text),
        _required("spec", sa.Text),
        _required("time_us", sa.Double),
        sa.Column("baseline_us", sa.Double),
        _required("fingerprint", sa.Text),
        _required("worker_id", sa.Text),
        _required("created_at", sa.Double),
        _required("narrowed", sa.Boolean, server_default=sa.false()),
        _required("report", sa.LargeBinary),
        _required("candidates", sa.LargeBinary),
        sqlite_autoincrement=True,
    )
    for name, columns in _RESULT_INDEXES.items():
        op.execute(f"CREATE INDEX {name} ON results ({columns})")

    op.create_table(
        "bests",
        *_change(),
        *_problem(),
        _required("environment", sa.Text),
        sa.Column("result_id", sa.BigInteger, sa.ForeignKey("results.id")),
    )
    _index_in_force("bests", "device_class", "problem_key", "m", "environment")
    op.create_index("bests_by_result", "bests", ["result_id", "superseded_by"])

    op.create_table(
        "pins",
        *_change(),
        *_problem(),
        sa.Column("spec", sa.Text),
        sa.Column("spec_message", sa.LargeBinary),
        _required("reason", sa.Text),
    )
    _index_in_force("pins", "device_class", "problem_key", "m")

    op.create_table(
        "rollouts",
        *_change(),
        _required("device_class", sa.Text),
        _required("environment", sa.Text),
    )
    _index_in_force("rollouts", "device_class")

    op.create_table(
        "fingerprints",
        _required("environment", sa.Text, primary_key=True),
        _required("family", sa.Text, primary_key=True),
        _required("fingerprint", sa.Text),
    )

    op.create_table(
        "usage",
        *_problem(primary_key=True),
        _required("source", sa.Text, primary_key=True),
        _required("stale", sa.Boolean, primary_key=True),
        _required("bucket_m", sa.Integer),
        _required("lookups", sa.BigInteger),
        _required("calls", sa.BigInteger),
        _required("captures", sa.BigInteger),
        _required("rejections", sa.BigInteger),
        _required("last_seen_at", sa.Double),
    )
