import os

import pytest

from tests.server.postgres import Postgres, find_programs


@pytest.fixture(scope="session")
def postgres():
    if find_programs() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs PostgreSQL's initdb")
    with Postgres() as cluster:
        yield cluster


@pytest.fixture
def postgres_url(postgres):
    return postgres.create_database()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'gemmtune.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """An empty database of each kind."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(autouse=True)
def private_gpu_locks(tmp_path_factory, monkeypatch):
    """Workers that a test starts neither block nor join any others on the machine."""
    monkeypatch.setenv("GEMMTUNE_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
