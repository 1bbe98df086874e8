"""Jobs, their tasks, and workers."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _required(name: str, kind: Any, *constraints: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *constraints, nullable=False, **options)


def upgrade() -> None:
    op.create_table(
        "jobs",
        _required("id", _ID, primary_key=True),
        _required("priority", sa.Integer),
        _required("labels", sa.JSON),
        sa.Column("idempotency_key", sa.Text, unique=True),
        sa.Column("request_digest", sa.Text),
        _required("created_at", sa.Double),
    )
    op.create_table(
        "tasks",
        _required("id", _ID, primary_key=True, autoincrement=False),
        _required("device_class", sa.Text),
        _required("problem_key", sa.Text),
        _required("m", sa.Integer),
        _required("environment", sa.Text),
        _required("effort", sa.Text),
        sa.Column("budget_s", sa.Double),
        _required("families", sa.Text),
        _required("state", sa.Text),
        _required("priority", sa.Integer),
        sa.Column("handed_to", sa.Text),
        sa.Column("workflow_id", sa.Text),
        sa.Column("worker_id", sa.Text),
        _required("attempts", sa.Integer, server_default="0"),
        _required("busy_count", sa.Integer, server_default="0"),
        sa.Column("started_at", sa.Double),
        sa.Column("finished_at", sa.Double),
        sa.Column("result_id", _ID),
        _required("reason", sa.Text, server_default=""),
    )
    op.create_index(
        "tasks_in_turn", "tasks", ["state", "device_class", sa.text("priority DESC"), "id"]
    )
    op.create_index("tasks_by_problem", "tasks", ["device_class", "problem_key", "m"])
    op.create_table(
        "job_tasks",
        _required("job_id", _ID, sa.ForeignKey("jobs.id"), primary_key=True),
        _required("position", sa.Integer, primary_key=True),
        _required("task_id", _ID, sa.ForeignKey("tasks.id"), index=True),
        sa.Column("cancelled_at", sa.Double),
    )
    op.create_table(
        "workers",
        _required("id", sa.Text, primary_key=True),
        _required("host", sa.Text),
        _required("pid", sa.Integer),
        _required("gpu", sa.Text),
        _required("device_class", sa.Text),
        _required("environment", sa.Text),
        _required("state", sa.Text),
        _required("reason", sa.Text, server_default=""),
        _required("child_restarts", sa.Integer, server_default="0"),
        _required("started_at", sa.Double),
        _required("heartbeat_at", sa.Double),
        _required("expires_at", sa.Double),
    )
