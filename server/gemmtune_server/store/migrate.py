"""Bringing the schema up to date."""

import threading
from importlib import resources

import sqlalchemy as sa

import gemmtune_migrations
from gemmtune_server.store.errors import InvalidDatabase
from gemmtune_server.store.schema import bests, state

_SCRIPTS = resources.files(gemmtune_migrations)
_ADVISORY_LOCK = int.from_bytes(b"gemmtune")
_alembic_lock = threading.Lock()  # Alembic keeps its context in module globals.


def known_versions() -> list[str]:
    """The schema versions of this release, oldest first."""
    names = (script.name for script in (_SCRIPTS / "versions").iterdir())
    return sorted(name.partition("_")[0] for name in names if name[0].isdecimal())


def schema_version(connection: sa.Connection) -> str | None:
    """None for an empty database."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    version: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return version


def has_schema(connection: sa.Connection) -> bool:
    """Of any release. Alembic's own table proves nothing, since other programs have one too."""
    return all(sa.inspect(connection).has_table(table.name) for table in (state, bests))


def is_outdated(connection: sa.Connection) -> bool:
    """Whether there is anything to migrate. Raises if this release may not use the database."""
    version, known = schema_version(connection), known_versions()
    if version is None or version in known:
        return version != known[-1]
    vouched = sa.select(state.c.oldest_reader).where(state.c.schema_version == version)
    if sa.inspect(connection).has_table(state.name) and connection.scalar(vouched) in known:
        return False
    raise InvalidDatabase(
        f"the database has schema {version}, which is too new for this release (schema "
        f"{known[-1]}): upgrade gemmtune; the database was left as it is"
    )


def upgrade(connection: sa.Connection) -> None:
    """Migrate in the caller's write transaction. Of processes that start together, one does it."""
    if connection.dialect.name == "postgresql":  # On SQLite the transaction is itself the lock.
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    if not is_outdated(connection):
        return

    from alembic import command, config  # Slow to import, and seldom needed.

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
    with _alembic_lock:
        command.upgrade(settings, "head")
    connection.execute(
        state.update().values(
            schema_version=schema_version(connection),
            oldest_reader=gemmtune_migrations.OLDEST_READER,
        )
    )
