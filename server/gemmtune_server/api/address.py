"""The address that a server listens on."""

import errno
import ipaddress
import logging
import os
import socket
from typing import NamedTuple

from gemmtune_server.api.errors import CannotListen, InvalidSettings
from gemmtune_server.api.security import Security

logger = logging.getLogger(__name__)


class Address(NamedTuple):
    host: str
    port: int
    """0 means any that is free."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if not (host and port.isdecimal() and len(port) <= 5 and int(port) < 65536):
            raise CannotListen(f"cannot listen on {text[:80]!r}: an address is HOST:PORT")
        return cls(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def check_exposure(self, security: Security) -> None:
        if self.is_loopback or security.insecure:
            return
        if not security.identifies_callers:
            raise InvalidSettings(
                f"{self} is open to other machines: set a token or mutual TLS, or pass --insecure"
            )
        if not security.tls_cert:
            logger.warning("%s has no TLS, so tokens cross the network as plain text", self)

    def check_free(self) -> None:
        """gRPC would not say why it cannot bind, and is content with one of a name's addresses."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise CannotListen(f"cannot listen on {self}: no such host") from None
        failures = []
        for family, *_, address in found:
            try:
                socket.create_server(address, family=family).close()
            except OSError as error:
                failures.append(error.errno or errno.EINVAL)
        if errno.EADDRINUSE in failures:
            raise CannotListen(f"cannot listen on {self}: the port is already in use")
        if len(failures) == len(found):
            raise CannotListen(f"cannot listen on {self}: {os.strerror(failures[0]).lower()}")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
