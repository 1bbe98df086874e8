"""Running one task to its end: a winner, a reason, or the queue again."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from threading import Event
from typing import Any

import sqlalchemy as sa

from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Candidate, Effort, TuneRequest, TuneResult
from gemmtune_kernels.search.search import LOOK_AHEAD
from gemmtune_kernels.values.errors import GemmtuneError, GpuBusy, GpuFault
from gemmtune_server.jobs import routing
from gemmtune_server.jobs.attempts import Attempt
from gemmtune_server.jobs.child import Abandoned, Crash, GpuChild
from gemmtune_server.jobs.errors import WorkerFailed
from gemmtune_server.jobs.settings import WorkerSettings
from gemmtune_server.jobs.status import TaskState
from gemmtune_server.jobs.transactions import despite_outages
from gemmtune_server.store import bests

MAX_BUSY_TRIES = 5
MAX_CROWDED_RETRIES = 2
"""After which timings taken beside another process's load are stored, marked as disturbed."""
MAX_CASUALTIES = 16
MAX_UNEXPLAINED_CRASHES = 3
_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, child: GpuChild, settings: WorkerSettings) -> None:
        self._child = child
        self._settings = settings
        self._casualties_of_requeued: dict[int, list[Candidate]] = {}

    def run(self, attempt: Attempt, abandon: Event) -> None:
        """Raises `WorkerFailed`, having given the task back, if the GPU is no longer sound."""
        task = attempt.task
        casualties = self._casualties_of_requeued.pop(task.id, [])
        try:
            request, upcoming = _requests(attempt)
            result = self._tune(request, upcoming, casualties, abandon)
            crowded = result.conditions.disturbance and result.conditions.other_processes
            if crowded and task.busy_count < MAX_CROWDED_RETRIES:
                raise GpuBusy(result.conditions.disturbance)
            attempt.finish(result)
            won = {"problem": str(result.problem), "spec": str(result.spec), **_fields(attempt)}
            _log.info("%(problem)s: %(spec)s won", won, extra=won)
        except Abandoned:
            attempt.give_back("its worker stopped")
        except WorkerFailed as error:
            attempt.give_back(str(error))
            raise
        except GpuBusy as error:
            if task.busy_count + 1 < MAX_BUSY_TRIES:
                attempt.give_back(str(error), busy=True)
                if casualties:
                    self._casualties_of_requeued[task.id] = casualties
                abandon.wait(self._settings.busy_backoff_s * 2**task.busy_count)
            else:
                _fail(attempt, f"the GPU was busy in each of {MAX_BUSY_TRIES} tries: {error}")
        except GemmtuneError as error:
            _fail(attempt, str(error))
        except Exception as error:
            _log.exception("task %d failed unexpectedly", task.id)
            _fail(attempt, f"internal error: {type(error).__name__}")

    def _tune(
        self,
        request: TuneRequest,
        upcoming: Sequence[TuneRequest],
        casualties: list[Candidate],
        abandon: Event,
    ) -> TuneResult:
        """Start over after each crash, having added its culprit to `casualties`."""
        unexplained = 0
        while True:
            request = replace(request, crashed=tuple(casualties))
            try:
                return self._child.tune(request, upcoming, abandon)
            except Crash as crash:
                _log.warning("%s: %s: %s", request.problem, crash.culprit or "the race", crash)
                if crash.culprit:
                    casualties.append(Candidate(crash.culprit, crash.outcome, str(crash)))
                else:
                    unexplained += 1
                if unexplained == MAX_UNEXPLAINED_CRASHES or len(casualties) == MAX_CASUALTIES:
                    crashes = unexplained + len(casualties)
                    raise GpuFault(f"gave up after {crashes} crashes; the last: {crash}") from None


@despite_outages
def _requests(attempt: Attempt) -> tuple[TuneRequest, list[TuneRequest]]:
    """The task's request, and those that will probably follow it."""
    worker, request = attempt.worker, _request_of(attempt.task)
    queued = routing.sent(worker, TaskState.QUEUED)
    with attempt.database.read() as connection:
        best = bests.incumbent(connection, worker.device, request.problem, worker.environment)
        following = connection.execute(queued.limit(LOOK_AHEAD)).all()
    upcoming = []
    for later in following:
        with suppress(GemmtuneError):  # It will fail in its own turn.
            upcoming.append(_request_of(later))
    return replace(request, incumbent=best), upcoming


def _request_of(task: sa.Row[Any]) -> TuneRequest:
    return TuneRequest(
        problem=Problem.from_key(task.problem_key, task.m),
        effort=Effort(task.effort),
        budget_s=task.budget_s,
        families=tuple(task.families.split()),
    )


def _fail(attempt: Attempt, reason: str) -> None:
    attempt.fail(reason)
    _log.info("task %d failed: %s", attempt.task.id, reason, extra=_fields(attempt))


def _fields(attempt: Attempt) -> dict[str, object]:
    """For the structured log."""
    worker = attempt.worker
    return {"task": attempt.task.id, "worker": worker.id, "device_class": worker.device.name}
