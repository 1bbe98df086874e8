"""The tables, as the newest migration leaves them. Times are in seconds since 1970.

Some are histories. A row of one takes effect at its `revision` and is in force until the revision
that it is `superseded_by`, so any earlier state can be read back.
"""

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData()

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")  # SQLite's row id must be an INTEGER.


def _required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _problem(**options: Any) -> list[sa.Column[Any]]:
    return [
        _required("device_class", sa.Text, **options),
        _required("problem_key", sa.Text, **options),
        _required("m", sa.Integer, **options),
    ]


def _history(name: str, subject: list[sa.Column[Any]], *rest: sa.schema.SchemaItem) -> sa.Table:
    """At most one row is in force for each value of the `subject` columns."""
    in_force = sa.text("superseded_by IS NULL")
    names = [column.name for column in subject]
    return sa.Table(
        name,
        metadata,
        _required("revision", _ID, primary_key=True, autoincrement=False),
        sa.Column("superseded_by", sa.BigInteger),
        _required("created_at", sa.Double),
        *subject,
        *rest,
        sa.Index(
            f"{name}_in_force",
            *names,
            unique=True,
            sqlite_where=in_force,
            postgresql_where=in_force,
        ),
        info={"subject": names},
    )


state = sa.Table(
    "state",
    metadata,
    _required("id", sa.Integer, primary_key=True, autoincrement=False),  # There is one row.
    _required("epoch", sa.Text),  # Empty in a backup, so that each restore begins its own.
    _required("revision", sa.BigInteger),
    _required("oldest_revision", sa.BigInteger),  # Earlier ones have been pruned.
    _required("schema_version", sa.Text),
    _required("oldest_reader", sa.Text),
)

results = sa.Table(
    "results",
    metadata,
    _required("id", _ID, primary_key=True),
    _required("digest", sa.LargeBinary, unique=True),  # Recognises a result that is imported twice.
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
    _required("narrowed", sa.Boolean, server_default=sa.false()),  # Only some families could win.
    # The columns above are for queries. The result itself is a `gemmtune.v1.Result`, which older
    # and newer releases can both read, cut in two because the candidates are long and seldom read.
    _required("report", sa.LargeBinary),
    _required("candidates", sa.LargeBinary),
    sa.Index("results_by_problem", "problem_key", "device_class", "m"),
    # A summary of a device class reads this alone, and none of the long rows.
    sa.Index(
        "results_by_device", "device_class", "id", "family", "fingerprint", "time_us", "baseline_us"
    ),
    sqlite_autoincrement=True,
)

RESULT_ORDERS: dict[str, tuple[sa.ColumnElement[Any], ...]] = {
    "age": (results.c.created_at, results.c.id),
    "shape": tuple(results.c["n", "k", "m", "id"]),
    "time": (results.c.time_us, results.c.id),
    "speedup": (sa.literal_column("coalesce(baseline_us / time_us, 1)"), results.c.id),
}
"""How the dashboard sorts. Each order's index also holds the columns that it filters on."""

for _name, _order in RESULT_ORDERS.items():
    _filters = results.c["device_class", "dtype", "family", "fingerprint", "m", "n", "k"]
    # PostgreSQL reads an index on an expression alone only if it also holds the operands.
    _operands = results.c["time_us", "baseline_us"] if _name == "speedup" else ()
    sa.Index(f"results_by_{_name}", *dict.fromkeys((*_order, *_filters, *_operands)))

bests = _history(
    "bests",
    [*_problem(), _required("environment", sa.Text)],
    sa.Column("result_id", sa.BigInteger, sa.ForeignKey("results.id")),  # Null once withdrawn.
    sa.Index("bests_by_result", "result_id", "superseded_by"),
)

pins = _history(
    "pins",
    _problem(),
    sa.Column("spec", sa.Text),  # Null once lifted.
    sa.Column("spec_message", sa.LargeBinary),
    _required("reason", sa.Text),
)

promotions = _history(
    "promotions",
    [_required("device_class", sa.Text)],
    _required("environment", sa.Text),  # The class's current one.
)

# Rows share the revision of their promotion, which thus orders those that are not withheld.
environments = _history(
    "environments",
    [_required(name, sa.Text, primary_key=True) for name in ("device_class", "environment")],
    _required("withheld", sa.Boolean),
)

# Workers of schema 0003 write their environment here whenever they start. Nothing reads it.
_history("rollouts", [_required("device_class", sa.Text)], _required("environment", sa.Text))

fingerprints = sa.Table(
    "fingerprints",
    metadata,
    _required("environment", sa.Text, primary_key=True),
    _required("family", sa.Text, primary_key=True),
    _required("fingerprint", sa.Text),
)

usage = sa.Table(
    "usage",
    metadata,
    *_problem(primary_key=True),
    _required("source", sa.Text, primary_key=True),
    _required("stale", sa.Boolean, primary_key=True),
    _required("bucket_m", sa.Integer),  # Where tuning on demand measures this problem.
    _required("lookups", sa.BigInteger),
    _required("calls", sa.BigInteger),
    _required("captures", sa.BigInteger),
    _required("rejections", sa.BigInteger),
    _required("last_seen_at", sa.Double),
    sa.Column("rejected_spec", sa.Text),  # The latest that a client has named.
    sa.Column("rejection_reason", sa.Text),
)

models = sa.Table(
    "models",
    metadata,
    _required("id", _ID, primary_key=True),
    _required("digest", sa.LargeBinary, unique=True),  # Of its name and its layers.
    _required("name", sa.Text),
    sa.Column("tuned_at", sa.Double),
    sa.Column("served_at", sa.Double),
    sqlite_autoincrement=True,
)

layers = sa.Table(
    "layers",
    metadata,
    sa.Column("model_id", sa.BigInteger, sa.ForeignKey("models.id"), primary_key=True),
    _required("position", sa.Integer, primary_key=True),
    _required("name", sa.Text),
    _required("launches", sa.Integer),  # In one step.
    _required("problem_key", sa.Text),
    _required("rows_per_token", sa.Integer),
    _required("expert_ranks", sa.Integer, server_default="1"),  # GPUs that share its experts.
    sa.Index("layers_by_problem", "problem_key"),
)
