"""The views that operators may rely on. docs/operations.md describes them."""

from alembic import op

revision = "0003"
down_revision = "0002"

_NOW = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400",
    "postgresql": "extract(epoch FROM statement_timestamp())",
}

_RESULT_COLUMNS = """
    r.id AS result_id, r.device_class, r.problem_key, r.m, r.n, r.k, r.dtype, r.environment,
    r.family, r.spec, r.time_us, r.baseline_us, r.baseline_us / r.time_us AS speedup,
    r.worker_id, r.created_at"""

_VIEWS = {
    # Subqueries, since SQLite does every join of an aggregate, even for columns that go unread.
    "best_kernels": f"""
        SELECT {_RESULT_COLUMNS}, b.revision,
            CASE
                WHEN (r.device_class, r.family, r.fingerprint) IN (
                    SELECT newest.device_class, f.family, f.fingerprint
                    FROM rollouts newest JOIN fingerprints f ON f.environment = newest.environment
                    WHERE newest.superseded_by IS NULL
                ) THEN 0
                WHEN r.device_class IN (SELECT device_class FROM rollouts) THEN 1
                ELSE 0
            END AS stale,
            (
                SELECT p.spec FROM pins p
                WHERE p.device_class = r.device_class AND p.problem_key = r.problem_key
                    AND p.m = r.m AND p.superseded_by IS NULL
            ) AS pinned_spec
        FROM bests b
        JOIN results r ON r.id = b.result_id
        WHERE b.superseded_by IS NULL""",
    "result_history": f"""
        SELECT {_RESULT_COLUMNS},
            (SELECT min(b.revision) FROM bests b WHERE b.result_id = r.id) AS revision
        FROM results r""",
    "pin_history": """
        SELECT revision, device_class, problem_key, m, spec, reason, created_at, superseded_by
        FROM pins""",
    # A count of bests, since PostgreSQL would answer NOT EXISTS by hashing all of them.
    "misses": """
        SELECT u.device_class, u.problem_key, u.m,
            CAST(sum(u.lookups) AS BIGINT) AS lookups,
            CAST(sum(u.calls) AS BIGINT) AS calls,
            CAST(sum(u.captures) AS BIGINT) AS captures,
            max(u.last_seen_at) AS last_seen_at
        FROM usage u
        WHERE u.source NOT IN ('pinned', 'measured') AND 0 = (
            SELECT count(*) FROM bests b
            WHERE b.device_class = u.device_class AND b.problem_key = u.problem_key
                AND b.m IN (u.m, u.bucket_m)
                AND b.superseded_by IS NULL AND b.result_id IS NOT NULL
        ) AND NOT EXISTS (
            SELECT 1 FROM pins p
            WHERE p.device_class = u.device_class AND p.problem_key = u.problem_key AND p.m = u.m
                AND p.superseded_by IS NULL AND p.spec IS NOT NULL
        )
        GROUP BY u.device_class, u.problem_key, u.m""",
    "job_progress": """
        SELECT j.id AS job_id, j.priority, CAST(j.labels AS TEXT) AS labels, j.created_at,
            count(t.id) AS total,
            count(*) FILTER (WHERE jt.cancelled_at IS NULL AND t.state = 'queued') AS queued,
            count(*) FILTER (WHERE jt.cancelled_at IS NULL AND t.state = 'running') AS running,
            count(*) FILTER (WHERE jt.cancelled_at IS NULL AND t.state = 'tuned') AS tuned,
            count(*) FILTER (WHERE jt.cancelled_at IS NULL AND t.state = 'skipped') AS skipped,
            count(*) FILTER (WHERE jt.cancelled_at IS NULL AND t.state = 'failed') AS failed,
            count(*) FILTER (WHERE jt.cancelled_at IS NOT NULL OR t.state = 'cancelled')
                AS cancelled
        FROM jobs j
        LEFT JOIN job_tasks jt ON jt.job_id = j.id
        LEFT JOIN tasks t ON t.id = jt.task_id
        GROUP BY j.id""",
    "worker_status": """
        SELECT w.id AS worker_id, w.host, w.gpu, w.device_class, w.environment,
            CASE
                WHEN w.state IN ('idle', 'draining') AND w.expires_at <= {now} THEN 'lost'
                WHEN w.state = 'idle' AND EXISTS (
                    SELECT 1 FROM tasks t WHERE t.state = 'running' AND t.worker_id = w.id
                ) THEN 'busy'
                ELSE w.state
            END AS state,
            w.reason, w.child_restarts, w.started_at, w.heartbeat_at
        FROM workers w""",
}


def upgrade() -> None:
    now = _NOW[op.get_bind().dialect.name]
    for name, query in _VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query.format(now=now)}")
