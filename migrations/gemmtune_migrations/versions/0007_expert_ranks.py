"""The number of GPUs that share out a layer's experts."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column(
        "layers", sa.Column("expert_ranks", sa.Integer, nullable=False, server_default="1")
    )
    op.execute("DROP VIEW model_layers")
    op.execute("""
        CREATE VIEW model_layers AS
        SELECT m.id AS model_id, m.name AS model, l.name AS layer, l.launches AS count,
            l.problem_key, l.rows_per_token, l.expert_ranks, m.tuned_at, m.served_at
        FROM models m
        JOIN layers l ON l.model_id = m.id""")
