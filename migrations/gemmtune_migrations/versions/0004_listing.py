"""An index for each order of the dashboard's results, with the columns that it filters on."""

from alembic import op

revision = "0004"
down_revision = "0003"

_FILTERS = "device_class, dtype, family, fingerprint"
_INDEXES = {
    "results_by_age": f"created_at, id, {_FILTERS}, m, n, k",
    "results_by_shape": f"n, k, m, id, {_FILTERS}",
    "results_by_time": f"time_us, id, {_FILTERS}, m, n, k",
    "results_by_speedup": f"coalesce(baseline_us / time_us, 1), id, {_FILTERS}, m, n, k",
}


def upgrade() -> None:
    for name, columns in _INDEXES.items():
        op.execute(f"CREATE INDEX {name} ON results ({columns})")
