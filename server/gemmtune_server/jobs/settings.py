"""How patient workers are."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerSettings:
    heartbeat_s: float = 5.0
    lost_after_s: float = 20.0
    """Silence after which the other workers take over a worker's task."""
    trial_limit_s: float = 10.0
    """For one candidate running alone; large problems get more."""
    silence_limit_s: float = 600.0
    """For a GPU child that reports nothing, beyond the task's budget."""
    busy_backoff_s: float = 0.5
    """The first pause after finding the GPU busy. It doubles each time."""
    drain_limit_s: float = 60.0
    """How long a running task may delay a shutdown."""
