"""The API server with a large database: start-up, memory, lookup latency and watcher fan-out.

    python -m benchmarks.service [--results 100000 1000000] [--db EMPTY_DATABASE_URL]

Every result is the best of a distinct problem, which is the worst case for memory. The server, the
empty handler that it is compared with, and the writer each have a process of their own.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import grpc
import sqlalchemy as sa

from gemmtune._wire import encode_problem
from gemmtune.v1 import tuner_pb2 as pb
from gemmtune.v1.tuner_pb2_grpc import TunerServiceStub
from gemmtune_kernels.context import Context
from gemmtune_kernels.device import CATALOGUE
from gemmtune_kernels.families import FAMILIES
from gemmtune_kernels.families.cublaslt import DEFAULT_SPEC
from gemmtune_kernels.problem import Problem
from gemmtune_kernels.tuning import Candidate, Conditions, Environment, Fate, Timing, TuneResult
from gemmtune_server.api.server import Settings, running
from gemmtune_server.store import revisions, schema
from gemmtune_server.store.database import Database
from gemmtune_server.store.results import record_result, result_row

DEVICE = CATALOGUE["h100"]
ENVIRONMENT = Environment(
    "benchmark", tuple((each.family, "0123456789abcdef") for each in FAMILIES)
)
MS_PER_KEY = 50
LOOKUPS = 5000
WRITES_PER_S = 10
WATCHERS = 100
WINNERS = 10


def problem_at(number):
    layer, m = divmod(number, MS_PER_KEY)
    return Problem(1 + m, 4096 + 64 * (layer % 200), 4096 + 64 * (layer // 200))


def sample_result():
    """A winner and four runners-up, with made-up times."""
    problem, timing = problem_at(15), Timing(10.0, 9.9, 10.1, 30)
    winner, *close = (estimate.spec for estimate in Context(DEVICE, problem).candidates()[:4])
    others = (Candidate(spec, Fate.FINALIST, timing=timing) for spec in (*close, DEFAULT_SPEC))
    return TuneResult(
        problem=problem,
        spec=winner,
        timing=timing,
        baseline=timing,
        error=0.1,
        runners_up=tuple(others),
        candidates=(),
        fingerprint="0123456789abcdef",
        conditions=Conditions(),
        elapsed_s=1.0,
    )


def fill(database, count):
    """Grow the database to `count` results. SQL copies one row, as workers would take hours.

    Each copy has a problem and a time of its own in the columns, which are what the server indexes.
    """
    row = result_row(sample_result(), DEVICE.name, ENVIRONMENT.name, "benchmark", time.time_ns())
    results, bests, state = schema.results, schema.bests, schema.state
    with database.write() as connection:
        held = connection.scalar(sa.select(sa.func.count()).select_from(results))
        last_id = connection.scalar(sa.select(sa.func.max(results.c.id))) or 0
        numbers = sa.select(sa.literal(held).label("i")).cte("numbers", recursive=True)
        numbers = numbers.union_all(sa.select(numbers.c.i + 1).where(numbers.c.i + 1 < count))
        layer = numbers.c.i // MS_PER_KEY
        n, k = 4096 + 64 * (layer % 200), 4096 + 64 * (layer // 200)
        values = {name: sa.literal(value, results.c[name].type) for name, value in row.items()} | {
            "digest": sa.cast(sa.cast(numbers.c.i, sa.Text), sa.LargeBinary),
            "problem_key": "n=" + sa.cast(n, sa.Text) + " k=" + sa.cast(k, sa.Text) + " dtype=bf16",
            "m": 1 + numbers.c.i % MS_PER_KEY,
            "n": n,
            "k": k,
            "time_us": 5 + numbers.c.i % 1009 * 0.005,
        }
        connection.execute(results.insert().from_select(list(values), sa.select(*values.values())))
        shared = (*bests.info["subject"], "created_at")
        new = sa.select(results.c.id, results.c.id, *results.c[shared]).where(
            results.c.id > last_id
        )
        connection.execute(bests.insert().from_select(["revision", "result_id", *shared], new))
        newest = sa.select(sa.func.max(bests.c.revision)).scalar_subquery()
        connection.execute(state.update().values(revision=newest))


def store_winner(database, result, number):
    with database.write() as connection:
        record_result(connection, DEVICE, ENVIRONMENT, replace(result, problem=problem_at(number)))


def serve(pipe, url):
    began = time.perf_counter()
    with running(Settings(url, "127.0.0.1:0", tune_misses=False)) as server:
        start_up_s = time.perf_counter() - began
        status = Path("/proc/self/status").read_text()
        peak_mib = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        pipe.send((server.address, start_up_s, peak_mib))
        pipe.recv()


def serve_nothing(pipe):
    async def empty(request, context):
        return pb.GetBestKernelResponse()

    async def run():
        handler = grpc.unary_unary_rpc_method_handler(
            empty, pb.GetBestKernelRequest.FromString, pb.GetBestKernelResponse.SerializeToString
        )
        service = "gemmtune.v1.TunerService", {"GetBestKernel": handler}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(*service)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        pipe.send(f"127.0.0.1:{port}")
        await asyncio.to_thread(pipe.recv)
        await server.stop(None)

    asyncio.run(run())


def keep_writing(pipe, url):
    result = sample_result()
    with Database.open(url) as database:
        pipe.send(None)
        while not pipe.poll(1 / WRITES_PER_S):
            store_winner(database, result, random.randrange(MS_PER_KEY))


@contextmanager
def process(target, *arguments):
    """Gives the first thing that `target` sends, and asks it to end afterwards."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=target, args=(theirs, *arguments), daemon=True)
    child.start()
    theirs.close()
    yield ours.recv()
    ours.send(None)
    child.join()


def latencies_us(addresses, count):
    """The servers take turns, in runs of 100 lookups of random problems."""
    chosen = random.Random(0).choices(range(count), k=LOOKUPS)
    requests = [pb.GetBestKernelRequest(problem=encode_problem(problem_at(i))) for i in chosen]
    calls = [TunerServiceStub(grpc.insecure_channel(a)).GetBestKernel for a in addresses]
    sources = {calls[0](request).answer.source for request in requests[:100]}
    assert sources == {pb.SOURCE_MEASURED}
    samples = [[] for _ in calls]
    for start in range(100, LOOKUPS, 100):
        for call, taken in zip(calls, samples, strict=True):
            for request in requests[start : start + 100]:
                began = time.perf_counter()
                call(request)
                taken.append((time.perf_counter() - began) * 1e6)
    return [statistics.quantiles(taken, n=100) for taken in samples]


async def fan_out_s(database, address):
    """For each new winner, from before it is written until the last watcher has it."""
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    channels = [grpc.aio.insecure_channel(address, own_connection) for _ in range(WATCHERS)]
    stubs = [TunerServiceStub(channel) for channel in channels]
    now = (await stubs[0].ListResults(pb.ListResultsRequest(page_size=1))).revision
    streams = [stub.WatchKernels(pb.WatchKernelsRequest(after=now)) for stub in stubs]
    await asyncio.gather(*(stream.read() for stream in streams))
    result, delays = sample_result(), []
    for number in range(WINNERS):
        began = time.perf_counter()
        store_winner(database, result, number)
        parts = await asyncio.gather(*(stream.read() for stream in streams))
        delays.append(time.perf_counter() - began)
        assert all(part.bests[0].m == problem_at(number).m for part in parts)
    await asyncio.gather(*(channel.close() for channel in channels))
    return delays


def report_serving(database, address, count):
    with process(serve_nothing) as empty, process(keep_writing, database.url):
        ours, floor = latencies_us([address, empty], count)
    for percent in (50, 99):
        ours_us, floor_us = ours[percent - 1], floor[percent - 1]
        print(
            f"GetBestKernel p{percent}, {WRITES_PER_S} writes a second: {ours_us:.0f} µs, "
            f"empty handler {floor_us:.0f} µs, {ours_us / floor_us:.2f}×"
        )
    delays = asyncio.run(fan_out_s(database, address))
    print(f"a winner reaches {WATCHERS} watchers: at worst {max(delays):.2f} s of {WINNERS} tries")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--results", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--db", help="an empty database; by default a temporary SQLite file")
    options = parser.parse_args()
    sizes = [0, *sorted(options.results)]
    with (
        tempfile.TemporaryDirectory() as folder,
        Database.open(options.db or Path(folder, "gemmtune.db")) as database,
    ):
        with database.read() as connection:
            if revisions.current(connection).number:
                parser.error(f"{database} is not empty")
        for count in sizes:
            if count:
                fill(database, count)
            with process(serve, database.url) as (address, start_up_s, peak_mib):
                print(f"{count:>9,} results: start-up {start_up_s:.1f} s, peak {peak_mib:.0f} MiB")
                if count == sizes[-1]:
                    report_serving(database, address, count)


if __name__ == "__main__":
    main()
