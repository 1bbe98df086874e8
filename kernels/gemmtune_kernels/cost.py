"""The cost model."""

from typing import NamedTuple


class Work(NamedTuple):
    """One launch, as work items that each take one block through part of k for one tile."""

    items: int
    resident_blocks: int
    """How many blocks an SM can hold at once."""
    steps: float
    """Pipeline steps of one item."""
    flops_per_step: int
    load_bytes_per_step: float
    """From L2 into the SM."""
    shared_bytes_per_step: float
    """From shared memory into the tensor cores."""
    steps_in_flight: int
    tile_elements: int
    split_k: int = 1
    cluster: int = 1
