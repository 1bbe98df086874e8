import pytest

from gemmtune_server.jobs.service import JobService
from gemmtune_server.store.database import Database
from tests.server.jobs.scripted import Script


@pytest.fixture
def jobs(database_url):
    with Database.open(database_url) as database:
        yield JobService(database)


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)
