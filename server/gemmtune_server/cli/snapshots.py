"""`gemmtune export` and `gemmtune import`."""

from pathlib import Path
from typing import Annotated

import typer

from gemmtune_server.cli.connection import Service, Target, require_existing
from gemmtune_server.cli.options import Device, Json
from gemmtune_server.cli.output import plural, print_json, say


def export_snapshot(
    file: Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False)],
    target: Target,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write the best results and the pins to a snapshot."""
    if not (target.remote or target.db):
        require_existing(None)  # Connecting checks a named database, but would make the default.
    with target.connect(device=target.device_or_replayed(device)) as client:
        count = client.export_snapshot(file)
    if as_json:
        print_json({"file": str(file), "results": count})
    else:
        say(f"Wrote {plural(count, 'result')} to {file}.")


def import_snapshot(
    file: Annotated[Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False)],
    service: Service,
    as_json: Json = False,
) -> None:
    """Add a snapshot's results and pins. Repeating it is harmless."""
    with service.connect(create=True) as client:
        added = client.import_snapshot(file)
    if as_json:
        print_json(added)
    else:
        say(
            f"Added {plural(added.added_results, 'result')} and {plural(added.added_pins, 'pin')}; "
            f"{plural(added.known_results, 'result')} known already."
        )
