import os
import subprocess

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


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A self-signed certificate, which is its own authority, and a key for each party."""
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "client", "stranger"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
            f"-keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
