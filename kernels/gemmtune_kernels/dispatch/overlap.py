"""Which launches a call makes, and how soon each may start.

They are a sort of the choices, a prologue that prepares the tokens, and the GEMM. Each lets the
next start only once all earlier work has ended, and none writes a weight. So the caller's `pdl`
concerns only the first of them. If that is the GEMM, it may follow a large kernel, and so waits
unless it gains from overlap.
"""

from typing import NamedTuple

from gemmtune_kernels.backends.prepared import PreparedKernel
from gemmtune_kernels.dispatch.quantiser import Quantiser
from gemmtune_kernels.dispatch.reorderer import Reorderer
from gemmtune_kernels.values.arguments import ChoicesParam


class Overlap(NamedTuple):
    launches_sort: bool
    gemm_sorts: bool
    sort_pdl: bool
    prologue_pdl: bool
    gemm_pdl: bool
    sets_up_early: bool
    routing_is_settled: bool
    """These two are as in `Operands`."""


def overlap_of(
    pdl: bool | None,
    prologue: Quantiser | Reorderer | None,
    choices: ChoicesParam | None,
    kernel: PreparedKernel,
) -> Overlap:
    unsorted = bool(choices and choices.positions)
    few = bool(choices and choices.are_few)
    # Unlike the quantiser, it reads the offsets, and reads a part of the weight before it waits.
    reorders = isinstance(prologue, Reorderer)

    gemm_sorts = few and kernel.can_sort and not (unsorted and reorders)
    launches_sort = unsorted and not gemm_sorts
    if unsorted:  # A GEMM that sorts them writes the offsets, and so must wait in any case.
        routing_is_settled = launches_sort and prologue is not None
    elif prologue is not None:
        routing_is_settled = True
    else:  # The choices are older than the last GEMM, but the offsets of a few may be its work.
        routing_is_settled = choices is not None and (gemm_sorts or not few)
    return Overlap(
        launches_sort,
        gemm_sorts,
        sort_pdl=pdl is not False,
        prologue_pdl=launches_sort or (bool(pdl) if reorders else pdl is not False),
        gemm_pdl=launches_sort or prologue is not None or (bool(pdl) and kernel.gains_from_overlap),
        sets_up_early=pdl is None and kernel.gains_from_overlap,
        routing_is_settled=routing_is_settled,
    )
