"""The `gemmtune` command."""

import sys
from importlib.util import find_spec

_SERVER_PACKAGES = ("typer", "rich", "sqlalchemy", "alembic", "dbos")


def main() -> None:
    # A plain install has this entry point too, but none of what it runs on.
    if missing := [name for name in _SERVER_PACKAGES if find_spec(name) is None]:
        sys.exit(
            f"gemmtune: this is the lookup client alone ({missing[0]} is missing). "
            "The commands need the `server` extra: pip install '.[server]' in a clone"
        )
    from gemmtune_server.cli.app import run

    sys.exit(run(sys.argv[1:]))
