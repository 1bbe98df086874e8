"""Seeded ways to share a grouped problem's rows among its groups."""

import itertools
from collections.abc import Sequence
from enum import StrEnum

import numpy

from gemmtune_kernels.errors import InvalidProblem
from gemmtune_kernels.problem import Problem


class Routing(StrEnum):
    EVEN = "even"
    """Each row is as likely to go to one group as to another."""
    SKEWED = "skewed"
    """Zipf's law: the i-th most popular group is 1/i as likely as the first."""


def group_offsets(
    problem: Problem, routing: Routing | Sequence[int], rng: numpy.random.Generator
) -> list[int]:
    """The `groups + 1` prefix sums of the groups' rows: drawn, or checked if they are given."""
    if isinstance(routing, Routing):
        ranks = 1 + rng.permutation(problem.groups)
        popularity = 1 / ranks if routing is Routing.SKEWED else numpy.ones(problem.groups)
        rows = rng.multinomial(problem.m, popularity / popularity.sum())
        return list(itertools.accumulate(rows.tolist(), initial=0))

    offsets = [int(offset) for offset in routing]
    bounded = [0, *offsets, problem.m]
    if len(offsets) != problem.groups + 1 or bounded != sorted(bounded):
        raise InvalidProblem(
            f"offsets must be {problem.groups + 1} rising numbers from 0 to at most {problem.m}"
        )
    return offsets
