"""Models with their layers, and the kernels that clients reject."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_VIEWS = {
    "model_layers": """
        SELECT m.id AS model_id, m.name AS model, l.name AS layer, l.launches AS count,
            l.problem_key, l.rows_per_token, m.tuned_at, m.served_at
        FROM models m
        JOIN layers l ON l.model_id = m.id""",
    "rejected_specs": """
        SELECT device_class, problem_key, m, rejected_spec AS spec, rejection_reason AS reason,
            CAST(sum(rejections) AS BIGINT) AS rejections, max(last_seen_at) AS last_seen_at
        FROM usage
        WHERE rejections > 0
        GROUP BY device_class, problem_key, m, rejected_spec, rejection_reason""",
}


def upgrade() -> None:
    op.create_table(
        "models",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("tuned_at", sa.Double),
        sa.Column("served_at", sa.Double),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "layers",
        sa.Column("model_id", sa.BigInteger, sa.ForeignKey("models.id"), primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("launches", sa.Integer, nullable=False),
        sa.Column("problem_key", sa.Text, nullable=False),
        sa.Column("rows_per_token", sa.Integer, nullable=False),
    )
    op.create_index("layers_by_problem", "layers", ["problem_key"])
    op.add_column("usage", sa.Column("rejected_spec", sa.Text))
    op.add_column("usage", sa.Column("rejection_reason", sa.Text))
    for name, query in _VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")
