"""Mark the results of races that only some families could win."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    narrowed = sa.Column("narrowed", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("results", narrowed)
