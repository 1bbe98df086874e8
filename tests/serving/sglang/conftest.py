import contextlib

import pytest


@pytest.fixture
def cpu_server(switched_on, tmp_path_factory):
    """Makes servers that are yet to start, with the plug-in switched on."""
    from tests.serving.sglang.cpu_server import CpuServer

    with contextlib.ExitStack() as servers:

        def make(card="h100", **environment):
            server = CpuServer(tmp_path_factory.mktemp("server"), switched_on | environment, card)
            servers.callback(server.close)
            return server

        yield make
