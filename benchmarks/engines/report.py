"""Comparisons as a Markdown table."""

import math
from collections.abc import Iterator, Sequence

from benchmarks.engines import traffic
from benchmarks.engines.cases import OURS, PREFILL_TOKENS, STOCK
from benchmarks.engines.figures import Figures
from benchmarks.engines.schedule import Comparison

ABSENT = "n/a"

_CONTEXTS = ", ".join(str(traffic.context_tokens(batch)) for batch in traffic.DECODE_COLUMNS)
_STEPS_LEGEND = f"""\
Each cell is gemmtune's speed-up, then the GPU's time for one step in µs: the fastest of stock's
choices / gemmtune. The batches have prompts of {_CONTEXTS} tokens, and the prefill has
{PREFILL_TOKENS:,}. A time with * may include waits for the host. KV cache is gemmtune's capacity
over stock's, from the memory that PyTorch holds when the cache is sized. Logits differ by the RMS
of their difference, over the RMS of stock's. The last column names stock's fastest kernel, or one
for each cell."""
_SERVING_LEGEND = f"""\
Each cell is gemmtune's speed-up, then output tokens a second from `vllm serve`: the fastest of
stock's choices / gemmtune. A request has {traffic.SERVED_PROMPT_TOKENS} tokens, and its answer
{traffic.SERVED_NEW_TOKENS}. Every other engine is paused meanwhile. One whole round is not timed,
and a sample during which a kernel was compiled is taken again. Each side's best round counts."""
_START_LEGEND = "Start-up is stock's seconds / gemmtune's, taken while other engines start too."


def markdown(comparisons: Sequence[Comparison], *, serving: bool, usable_bytes: float) -> str:
    columns = [*traffic.DECODE_COLUMNS.values(), traffic.PREFILL_COLUMN]
    columns = list(traffic.SERVED_COLUMNS.values()) if serving else columns
    headings = ["case", "layers", *columns, "start-up"]
    headings += [] if serving else ["KV cache", "logits differ by", "against"]
    rows = [headings, ["---"] * len(headings)]
    for each in comparisons:
        speeds = [_speed(each, column, higher_is_faster=serving) for column in columns]
        rows.append([each.case.name, str(each.case.layers), *speeds, _start_up(each)])
        if not serving:
            rows[-1] += [
                _capacity(each, usable_bytes),
                _logits_difference(each),
                _rivals(each, columns),
            ]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([table, *(line for each in comparisons for line in failures(each))])


def legend(*, serving: bool) -> str:
    return f"{_SERVING_LEGEND if serving else _STEPS_LEGEND}\n{_START_LEGEND}"


def failures(comparison: Comparison) -> Iterator[str]:
    for side, figures in comparison.sides.items():
        if figures.failure:
            yield f"FAILED: {comparison.case.name}, {side}: {figures.failure}"
        if figures.facts and not figures.facts.finite:
            yield f"FAILED: {comparison.case.name}, {side}: some logits are not finite"


def _speed(comparison: Comparison, column: str, *, higher_is_faster: bool) -> str:
    # A server that stalls for one round, as stock's can, must not flatter its rival.
    summary = Figures.highest if higher_is_faster else Figures.median
    samples = {side: summary(figures, column) for side, figures in comparison.sides.items()}
    ours = samples.pop(OURS)
    stock = (max if higher_is_faster else min)(filter(None, samples.values()), default=None)
    both = " / ".join(
        f"{each.value:.0f}{'*' if each.waited_for_host else ''}" if each else ABSENT
        for each in (stock, ours)
    )
    if not (stock and ours):
        return both
    speed_up = ours.value / stock.value if higher_is_faster else stock.value / ours.value
    return f"{speed_up:.3f}× ({both})"


def _rivals(comparison: Comparison, columns: Sequence[str]) -> str:
    def fastest(column: str) -> str:
        sides = ((side, figures.median(column)) for side, figures in comparison.sides.items())
        times = {side: time.value for side, time in sides if time and side != OURS}
        if not times:
            return ABSENT
        side = min(times, key=times.__getitem__)
        facts = comparison.sides[side].facts
        return (facts and facts.kernel) or comparison.case.rivals[side]

    kernels = [fastest(column) for column in columns]
    return kernels[0] if len(set(kernels)) == 1 else ", ".join(kernels)


def _start_up(comparison: Comparison) -> str:
    seconds = (comparison.sides[side].start_s for side in (STOCK, OURS))
    return " / ".join(ABSENT if each is None else f"{each:.0f}" for each in seconds)


def _capacity(comparison: Comparison, usable_bytes: float) -> str:
    stock, ours = (comparison.sides[side].facts for side in (STOCK, OURS))
    if not (stock and stock.profiled_bytes and ours and ours.profiled_bytes):
        return ABSENT
    return f"{(usable_bytes - ours.profiled_bytes) / (usable_bytes - stock.profiled_bytes):.1%}"


def _logits_difference(comparison: Comparison) -> str:
    stock, ours = (comparison.sides[side].facts for side in (STOCK, OURS))
    if not (stock and any(stock.logits) and ours and ours.logits):
        return ABSENT
    return f"{math.dist(ours.logits, stock.logits) / math.hypot(*stock.logits):.1%}"
