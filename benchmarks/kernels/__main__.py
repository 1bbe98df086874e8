import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import groupby
from pathlib import Path

import torch

import benchmarks.kernels
from benchmarks.kernels import (
    dense,
    feed_forward,
    figures,
    fp4,
    fp8,
    gated,
    moe,
    other_formats,
    report,
    w4a16,
)
from benchmarks.kernels.figures import Figures
from benchmarks.kernels.harness import Table, open_bench
from benchmarks.kernels.timing import ROUNDS
from gemmtune import GemmtuneError
from gemmtune_kernels.backends.cublaslt import kernel as cublaslt
from gemmtune_kernels.problem.tuning import Effort
from gemmtune_kernels.runtime import devices, nvrtc

SECTIONS = {
    "dense": [dense.TABLE],
    "gated": [gated.TABLE],
    "w4a16": [w4a16.TABLE],
    "fp8": [fp8.TABLE],
    **{table.name: [table] for table in (*fp4.TABLES, *other_formats.TABLES)},
    "moe": [moe.TABLE, feed_forward.TABLE],
    "portable": [dense.PORTABLE_TABLE],
}
TABLES = {table.name: table for tables in SECTIONS.values() for table in tables}


def measure(tables: Sequence[Table], options: argparse.Namespace) -> Iterator[Figures]:
    card, versions = devices.gpu_info().name, describe_versions()
    for families, alike in groupby(tables, lambda table: table.families):
        with tempfile.TemporaryDirectory() as folder:
            # A race among some families gets a database to itself. Elsewhere its winner would
            # either hide behind a faster best, or pass for the best of all families.
            database = (not families and options.db) or Path(folder, "results.db")
            with (
                open_bench(database, families, options.rounds) as bench,
                torch.cuda.stream(torch.cuda.Stream()),
            ):
                for table in alike:
                    measured = Figures(table.name, card, versions)
                    bench.run(table, options.m or table.tokens, options.effort, measured)
                    yield measured


def describe_versions() -> str:
    versions = {
        "driver for CUDA": devices.driver_version(),
        "NVRTC": nvrtc.version(),
        "cuBLASLt": cublaslt.version(),
        "PyTorch": torch.__version__,
    }
    for peer in ("humming-kernels", "sgl-deep-gemm", "vllm"):
        with suppress(metadata.PackageNotFoundError):
            versions[peer] = metadata.version(peer)
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.kernels",
        description=benchmarks.kernels.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; all by default")
    add("--db", metavar="URL", help="keep results here, and tune only what has no fresh one")
    add("--effort", choices=list(map(str, Effort)), default="default")
    add("--m", nargs="+", type=int, help="numbers of tokens, in place of each table's own")
    add("--rounds", type=int, default=ROUNDS, help="many hold heavy problems at the power cap")
    add("--json", type=Path, metavar="FILE", help="save the figures after each table")
    add("--from-json", nargs="+", type=Path, metavar="FILE", help="measure nothing: show these")
    add("--brief", action="store_true", help="leave out each layer's times and specs")
    add("--plot", type=Path, metavar="FILE.svg", help="draw speed-up against m")
    options = parser.parse_args()
    if not set(options.sections) <= set(SECTIONS):
        parser.error(f"choose among {', '.join(SECTIONS)}")
    if min([options.rounds, *(options.m or ())]) < 1:
        parser.error("--m and --rounds must be positive")
    return options


def main() -> None:
    options = parse_options()
    tables = [table for section in options.sections or SECTIONS for table in SECTIONS[section]]
    if options.from_json:
        source = (f for f in figures.load(options.from_json) if TABLES[f.table] in tables)
    else:
        source = measure(tables, options)

    run = []
    for measured in source:
        run.append(measured)
        if options.json:
            figures.save(options.json, run)
        table = TABLES[measured.table]
        print(report.markdown(table, measured, per_layer=not options.brief), flush=True)
    if options.plot and run:
        report.plot(options.plot, TABLES, run)
    if failed := [measured.table for measured in run if measured.failures]:
        sys.exit(f"something failed in: {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except (GemmtuneError, OSError) as error:
        sys.exit(str(error))
