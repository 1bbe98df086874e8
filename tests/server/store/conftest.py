import pytest

from gemmtune_server.store.database import Database


@pytest.fixture
def database(database_url):
    with Database.open(database_url) as database:
        yield database
