"""Who may call: TLS, mutual TLS and bearer tokens."""

import hashlib
import hmac
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from gemmtune_server.api.errors import InvalidSettings, PermissionDenied, Unauthenticated


@dataclass(frozen=True, kw_only=True)
class Security:
    """Once either token is set, every call needs one. The write token may also read."""

    read_token: str | None = field(default=None, repr=False)
    write_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    """Callers must show a certificate that this authority signed."""
    insecure: bool = False
    """Allow listening beyond loopback although anyone may call."""

    def __post_init__(self) -> None:
        for token in (self.read_token, self.write_token):
            if token is not None and not (token and all("!" <= char <= "~" for char in token)):
                raise InvalidSettings("a token must be visible ASCII characters, at least one")
        if self.read_token and self.read_token == self.write_token:
            raise InvalidSettings("the read token and the write token must differ")
        tls_files = self.tls_cert, self.tls_key, self.tls_client_ca
        if any(tls_files) and not (self.tls_cert and self.tls_key):
            raise InvalidSettings("TLS needs both a certificate and its key")

    @property
    def uses_tokens(self) -> bool:
        return bool(self.read_token or self.write_token)

    @property
    def identifies_callers(self) -> bool:
        return self.uses_tokens or self.tls_client_ca is not None

    def authorise(self, authorization: str, *, writes: bool) -> None:
        """Check the value of an `authorization` header."""
        if not self.uses_tokens:
            return
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("the service needs a bearer token")
        may_read, may_write = _matches(token, self.read_token), _matches(token, self.write_token)
        if not (may_read or may_write):
            raise Unauthenticated("the service does not know this token")
        if writes and not may_write:
            raise PermissionDenied("this call needs the write token")

    def server_credentials(self) -> grpc.ServerCredentials | None:
        """None without TLS."""
        if not (self.tls_cert and self.tls_key):
            return None
        key, chain = _read(self.tls_key), _read(self.tls_cert)
        client_ca = _read(self.tls_client_ca) if self.tls_client_ca else None
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # gRPC would only say that it cannot bind.
        try:
            trial.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except ssl.SSLError:
            raise InvalidSettings(
                f"{self.tls_cert} and {self.tls_key} are not a PEM certificate "
                "and its unencrypted key"
            ) from None
        try:
            if self.tls_client_ca:
                trial.load_verify_locations(self.tls_client_ca)
        except ssl.SSLError:
            raise InvalidSettings(f"{self.tls_client_ca} is not a PEM certificate") from None
        return grpc.ssl_server_credentials([(key, chain)], client_ca, client_ca is not None)


def _matches(given: str, token: str | None) -> bool:
    """Compares digests, so that the time taken reveals not even the token's length."""
    if token is None:
        return False
    return hmac.compare_digest(*(hashlib.sha256(text.encode()).digest() for text in (given, token)))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidSettings(f"cannot read {path}: {error.strerror}") from None
