"""Follow a job to its end, and say so while it waits for a worker."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from gemmtune import Client, ServiceUnavailable
from gemmtune.v1 import tuner_pb2 as pb
from gemmtune_server.cli import output
from gemmtune_server.cli.connection import Session

_POLL_INTERVAL_S = 0.1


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
