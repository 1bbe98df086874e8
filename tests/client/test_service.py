import socket
import subprocess

import grpc
import pytest

import gemmtune
from gemmtune import Source, Tls
from gemmtune_server.api.security import Security
from tests.server.samples import PROBLEM, eventually, record


def restart(server, **security):
    server.stop()
    server.start(security=Security(**security))


def test_a_token_goes_with_calls_and_with_the_watch(server, connect, caplog):
    restart(server, read_token="reader-" + "r" * 20, write_token="writer-" + "w" * 20)
    record(server.database)
    reader = connect(token="reader-" + "r" * 20 + "\n")
    eventually(lambda: reader.lookup(PROBLEM).source is Source.MEASURED)
    assert connect(token="writer-" + "w" * 20).tune([PROBLEM]).id

    stranger = connect(token="hunter2", cache_dir=False)
    stranger.sync()
    assert stranger.lookup(PROBLEM).source is Source.ESTIMATED
    for client, code in ((reader, "PERMISSION_DENIED"), (stranger, "UNAUTHENTICATED")):
        with pytest.raises(gemmtune.ServiceError) as refusal:
            client.tune([PROBLEM])
        assert refusal.value.code is grpc.StatusCode[code]
    assert "token" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_client_that_cannot_learn_its_device_says_why(server, connect):
    restart(server, read_token="reader-" + "r" * 20, write_token="writer-" + "w" * 20)
    record(server.database)
    with pytest.raises(gemmtune.UnknownDevice, match=r"name a device class.*token"):
        connect(device="", token="hunter2", cache_dir=False).lookup(PROBLEM)


def test_mutual_tls(server, connect, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names, "-out", cert, "-keyout", key], check=True)
    restart(server, tls_cert=cert, tls_key=key, tls_client_ca=cert)
    assert connect(tls=Tls(cert, cert, key)).best(PROBLEM).source is Source.ESTIMATED
    for tls in (None, Tls(), Tls(ca_file=cert)):
        with pytest.raises(gemmtune.ServiceUnavailable):
            connect(tls=tls).best(PROBLEM)


def test_a_loopback_service_is_reached_without_the_environments_proxy(connect, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        for name in ("no_proxy", "no_grpc_proxy", "grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{silent_proxy.getsockname()[1]}")
        assert connect().best(PROBLEM).source is Source.ESTIMATED


def test_a_service_that_never_answers_holds_up_no_lookup():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with gemmtune.Client(address, device="h100", timeout_s=0.2, cache_dir=False) as client:
            assert client.lookup(PROBLEM).source is Source.ESTIMATED
            with pytest.raises(gemmtune.ServiceUnavailable, match="did not answer in time"):
                client.best(PROBLEM)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": ["cutlass"]}, "unknown family 'cutlass'"),
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"timeout_s": 0}, "timeout_s"),
        ({"workspace_bytes": -1}, "workspace_bytes"),
        ({"token": "two\nlines"}, "one line"),
        ({"tls": Tls(ca_file="missing.pem")}, "cannot read missing.pem"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        gemmtune.Client("127.0.0.1:0", **options)
