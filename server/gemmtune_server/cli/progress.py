"""Follow a job to its end, and report on its tasks."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from gemmtune import Client, ServiceUnavailable
from gemmtune._wire import decode_problem, decode_spec
from gemmtune.v1 import tuner_pb2 as pb
from gemmtune_kernels.device import parse_device
from gemmtune_kernels.problem import Problem
from gemmtune_server.cli import output
from gemmtune_server.cli.connection import Session
from gemmtune_server.roofline import share_of_roofline

TIMING_HEADINGS = ("spec", "µs", "cuBLAS µs", "speed-up", "roofline")

_POLL_INTERVAL_S = 0.1
_COUNTS = ("tuned", "skipped", "failed", "cancelled", "running", "queued")


def follow(session: Session, job: pb.Job) -> pb.Job:
    """Shows a job's progress until it ends, and returns it as it ended."""
    awaited: list[str] = []
    try:
        with _meter(job) as show:
            for status in _statuses(session, job):
                if status.waiting_for != awaited:
                    awaited = list(status.waiting_for)
                    warn_if_waiting(session.client, status)
                show(status)
    except KeyboardInterrupt:
        if session.check_workers:  # They are leaving, and the job would hold up the next one.
            session.client.job(job.id).cancel()
            output.warn(f"Job {job.id} is cancelled. What it has tuned is stored.")
        else:
            output.warn(f"Job {job.id} goes on: `gemmtune jobs watch {job.id}` follows it again.")
        raise
    return status


@contextmanager
def _meter(job: pb.Job) -> Iterator[Callable[[pb.Job], None]]:
    """A bar on a terminal. In a log, where a bar cannot move, a line for each per cent."""
    console, total = output.console(stderr=True), job.progress.total
    if console.is_interactive:
        label, eta = TextColumn(f"Job {job.id}"), TextColumn("{task.description}")
        columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), eta)
        with Progress(*columns, console=console) as bar:
            row = bar.add_task("", total=total)
            yield lambda status: bar.update(row, completed=done(status), description=_eta(status))
        return

    logged: set[int] = set()

    def log(status: pb.Job) -> None:
        if (percent := 100 * done(status) // max(total, 1)) not in logged:
            logged.add(percent)
            output.warn(f"Job {job.id}: {done(status):,}/{total:,} {_eta(status)}".rstrip())

    yield log


def _eta(job: pb.Job) -> str:
    return f"{timedelta(seconds=round(job.eta_s))} left" if job.eta_s else ""


def _statuses(session: Session, job: pb.Job) -> Iterator[pb.Job]:
    handle = session.client.job(job.id)
    if not session.check_workers:
        yield from handle.progress()
        return
    yield job
    while job.state in (pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING):
        session.check_workers()
        time.sleep(_POLL_INTERVAL_S)
        yield (job := handle.status())


def done(job: pb.Job) -> int:
    return job.progress.total - job.progress.queued - job.progress.running


def summary(job: pb.Job) -> str:
    counts = ((getattr(job.progress, name), name) for name in _COUNTS)
    words = ", ".join(f"{count:,} {name}" for count, name in counts if count) or "nothing to tune"
    state = output.enum_word(job, "state")
    return f"Job {job.id} {state}: {words.replace('skipped', 'needed no tuning')}."


def served_devices(client: Client) -> list[str]:
    """The class of each worker that takes tasks."""
    pages = client.service.pages("ListWorkers", pb.ListWorkersRequest())
    live = (pb.WORKER_STATE_IDLE, pb.WORKER_STATE_BUSY)
    return [worker.device for page in pages for worker in page.workers if worker.state in live]


def warn_if_waiting(client: Client, job: pb.Job) -> None:
    if job.waiting_for:
        served = ""
        with suppress(ServiceUnavailable):  # A hint must not end a watch that would wait it out.
            served = ", ".join(sorted(set(served_devices(client))))
        others = f" There are workers for {served}." if served else ""
        output.warn(f"No worker serves {', '.join(job.waiting_for)}, so the job waits.{others}")


def announce(client: Client, job: pb.Job, as_json: bool) -> None:
    warn_if_waiting(client, job)
    if as_json:
        output.print_json(job)
    else:
        output.say(summary(job))


def report(
    job: pb.Job,
    tasks: Sequence[pb.Task],
    as_json: bool,
    layers: Mapping[Problem, Mapping[str, None]] | None = None,
) -> None:
    if as_json:
        output.print_json(output.message_fields(job) | {"tasks": tasks})
    elif tasks:
        rows = (_row(task, layers or {}, len(job.devices) > 1) for task in tasks)
        output.print_table(("layer", "problem", "device", *TIMING_HEADINGS, "note"), rows)
    output.warn(summary(job))
    output.warn_if_replayed(job.devices)


def exit_unless_succeeded(job: pb.Job) -> None:
    if job.state != pb.JOB_STATE_SUCCEEDED:
        raise typer.Exit(1)


def timing_cells(
    problem: Problem, device: str, time_us: float | None, baseline_us: float | None
) -> tuple[str, ...]:
    """The cells under `TIMING_HEADINGS`, after the spec."""
    share = time_us and share_of_roofline(problem, parse_device(device), time_us)
    return (
        output.microseconds(time_us),
        output.microseconds(baseline_us),
        output.speed_up(time_us, baseline_us),
        f"{share:.0%}" if share else output.MISSING,
    )


def _row(
    task: pb.Task, layers: Mapping[Problem, Mapping[str, None]], with_device: bool
) -> tuple[object, ...]:
    problem, result = decode_problem(task.problem), task.result
    place = (", ".join(layers.get(problem, ())), problem, task.device if with_device else "")
    if not task.HasField("result"):
        note = ": ".join(filter(None, (output.enum_word(task, "state"), task.reason)))
        return (*place, *[""] * len(TIMING_HEADINGS), note)
    times = timing_cells(problem, task.device, result.timing.median_us, result.baseline.median_us)
    return (*place, decode_spec(result.spec), *times, result.conditions.disturbance)
