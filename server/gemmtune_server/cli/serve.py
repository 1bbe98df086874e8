"""`gemmtune serve` and `gemmtune worker`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gemmtune_kernels.errors import NoGpu
from gemmtune_server.cli.connection import database_url, worker_gpus
from gemmtune_server.cli.options import BadOptions, Db, Replay, Workers, option
from gemmtune_server.cli.output import plural, warn, warn_if_replayed


@dataclass(frozen=True)
class Credentials:
    read_token: Annotated[
        str | None,
        option("--read-token", "Grants lookups; safer in the variable.", metavar="TOKEN"),
    ] = None
    write_token: Annotated[
        str | None, option("--write-token", "Grants everything; likewise.", metavar="TOKEN")
    ] = None
    tls_cert: Annotated[
        Path | None, option("--tls-cert", "The service's certificate.", exists=True)
    ] = None
    tls_key: Annotated[
        Path | None, option("--tls-key", "That certificate's private key.", exists=True)
    ] = None
    tls_client_ca: Annotated[
        Path | None,
        option("--tls-client-ca", "Require client certificates from this authority.", exists=True),
    ] = None
    insecure: Annotated[
        bool, option("--insecure", "Listen beyond loopback without credentials.")
    ] = False


def serve(
    credentials: Credentials,
    listen: Annotated[
        str, option("--listen", "Where to serve gRPC.", metavar="HOST:PORT")
    ] = "127.0.0.1:50051",
    db: Db = None,
    replay: Replay = None,
    workers: Workers = True,
    tune_misses: Annotated[
        bool, option("--tune-misses/--no-tune-misses", "Tune what clients miss most.")
    ] = True,
) -> None:
    """Run the API, and a worker for each local GPU."""
    try:
        gpus = worker_gpus(replay) if workers else []
    except NoGpu as error:
        raise NoGpu(f"{error} or --no-workers") from None

    from gemmtune_server.api.security import Security
    from gemmtune_server.api.server import Settings, running

    security = Security(**vars(credentials))
    settings = Settings(database_url(db), listen, tune_misses=tune_misses, security=security)
    with running(settings, gpus) as server:
        warn(f"Serving {server.database} on {server.address} with {plural(len(gpus), 'worker')}.")
        warn_if_replayed(gpu.name for gpu in gpus)
        server.wait()


def worker(db: Db = None, replay: Replay = None) -> None:
    """Run a worker for each visible GPU. SIGTERM lets the running tasks finish."""
    if not db:
        raise BadOptions("a worker needs the fleet's database: give --db or GEMMTUNE_DB")
    gpus = worker_gpus(replay)

    from gemmtune_server.jobs.supervisor import Supervisor
    from gemmtune_server.store.database import Database

    with Database.open(db) as database, Supervisor(database.url, gpus) as supervisor:
        warn(f"Starting {plural(len(gpus), 'worker')} for {database}.")
        warn_if_replayed(gpu.name for gpu in gpus)
        supervisor.run()
