"""The inference servers that have a plug-in, and how a plug-in says no to one."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import NamedTuple, NoReturn

from gemmtune._errors import InvalidOption


class Server(NamedTuple):
    name: str
    versions: tuple[str, ...]
    """The releases whose hooks the plug-in knows."""

    @property
    def package(self) -> str:
        """Also what `--for` calls it."""
        return self.name.lower()

    @contextmanager
    def expected_hooks(self) -> Iterator[None]:
        """Round code that reaches into it. Going on without a hook could give wrong results."""
        try:
            yield
        except (ImportError, AttributeError, TypeError) as error:
            raise self._unexpected(str(error)) from error

    def require_known_version(self) -> None:
        if metadata.version(self.package).partition("+")[0] not in self.versions:
            raise self._unexpected("its models may read weights in ways that gemmtune cannot see")

    def _unexpected(self, how: str) -> InvalidOption:
        *older, newest = self.versions
        return InvalidOption(
            f"{self.name} {metadata.version(self.package)} is not as gemmtune expects ({how}). It "
            f"works with {', '.join(older)} and {newest}: install one, or unset GEMMTUNE_ENABLE"
        )


VLLM = Server("vLLM", ("0.26.0", "0.36.0"))
SGLANG = Server("SGLang", ("0.5.17", "0.5.23", "1.0.1"))


def refusal(feature: str) -> str:
    return f"gemmtune does not work with {feature}: unset GEMMTUNE_ENABLE to use that"


def refuse(feature: str, *_: object, **__: object) -> NoReturn:
    """It takes any further arguments, so as to stand in for a server's method."""
    raise InvalidOption(refusal(feature))
