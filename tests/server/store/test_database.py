import sqlite3
import subprocess
import sys
from contextlib import closing
from subprocess import PIPE

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gemmtune_server.jobs import tables as job_tables
from gemmtune_server.store import migrate, revisions
from gemmtune_server.store.database import Database
from gemmtune_server.store.errors import DatabaseUnavailable, InvalidDatabase
from gemmtune_server.store.schema import metadata, state
from tests.server.samples import record

OPEN_ON_CUE = """
import sys, alembic.command
from gemmtune_server.store import database, revisions
input("ready\\n")
print(revisions.current(database.Database.open(sys.argv[1]).read()).epoch)
"""


def pretend_migrated(database, version, oldest_reader):
    with database.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = :v"), {"v": version})
        connection.execute(
            state.update().values(schema_version=version, oldest_reader=oldest_reader)
        )


def epoch_at(url):
    with Database.open(url) as database, database.read() as connection:
        return revisions.current(connection).epoch


@pytest.mark.filterwarnings("ignore:.*expression-based index")  # SQLite cannot list those.
def test_the_migrations_build_the_declared_tables(database):
    assert job_tables.tasks.metadata is metadata
    with database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert migrate.schema_version(connection) == migrate.known_versions()[-1]


def test_processes_that_start_together_migrate_once(database_url):
    command = [sys.executable, "-c", OPEN_ON_CUE, database_url]
    processes = [subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) for _ in range(3)]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(file=process.stdin, flush=True)
    epochs = {process.communicate()[0].strip() for process in processes}
    assert epochs == {epoch_at(database_url)}


def test_a_newer_schema_opens_only_if_it_vouches_for_this_release(database):
    record(database)
    pretend_migrated(database, "9000", oldest_reader=migrate.known_versions()[-1])
    with Database.open(database.url) as rolled_back:
        record(rolled_back)
        with rolled_back.read() as connection:
            assert migrate.schema_version(connection) == "9000"

    pretend_migrated(database, "9000", oldest_reader="8999")
    with pytest.raises(InvalidDatabase, match="schema 9000, which is too new"):
        Database.open(database.url)


def test_a_refused_file_is_left_untouched(tmp_path):
    path = tmp_path / "future.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("CREATE TABLE alembic_version AS SELECT '9000' AS version_num")
    before = path.read_bytes()
    with pytest.raises(InvalidDatabase, match="too new"):
        Database.open(path)
    assert path.read_bytes() == before
    assert [file.name for file in tmp_path.iterdir()] == ["future.db"]


def test_a_file_that_is_no_database_is_named_and_kept(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("not a database\n" * 100)
    with pytest.raises(InvalidDatabase, match=r"notes\.txt: file is not a database"):
        Database.open(path)
    assert path.read_text() == "not a database\n" * 100


def test_a_path_may_hold_what_a_url_would_escape(tmp_path):
    path = tmp_path / "new folder" / "50% of a?b#c.db"
    with Database.open(path) as database:
        assert path.exists()
        assert epoch_at(database.url) == epoch_at(path)


@pytest.mark.parametrize(
    ("url", "cause"),
    [("mysql://db/gemmtune", "not mysql"), ("sqlite://", "must be a file"), ("://", "malformed")],
)
def test_unusable_urls_are_refused(url, cause):
    with pytest.raises(InvalidDatabase, match=cause):
        Database.open(url)


def test_an_unreachable_server_is_reported_without_the_password(tmp_path):
    with pytest.raises(DatabaseUnavailable) as refusal:
        Database.open(f"postgresql://me:hunter2@/gemmtune?host={tmp_path}&password=hunter2")
    assert "hunter2" not in str(refusal.value)
