from contextlib import ExitStack

import grpc
import pytest

from gemmtune.v1.tuner_pb2_grpc import TunerServiceStub
from gemmtune_server.api.server import Settings, running
from gemmtune_server.store.database import Database


@pytest.fixture
def database(sqlite_url):
    """The servers' database, as a worker would have it open."""
    with Database.open(sqlite_url) as database:
        yield database


@pytest.fixture
def serve(database):
    """Starts a server without workers, which sees whatever has been stored until then."""
    with ExitStack() as stack:

        def start(url=database.url, **settings):
            settings = {"listen": "127.0.0.1:0", "tune_misses": False, **settings}
            return stack.enter_context(running(Settings(url, **settings)))

        yield start


@pytest.fixture
def connect(serve):
    """Starts a server and returns a stub for it."""
    with ExitStack() as stack:

        def start(*url, **settings):
            channel = grpc.insecure_channel(serve(*url, **settings).address)
            return TunerServiceStub(stack.enter_context(channel))

        yield start
