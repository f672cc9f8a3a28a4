"""Saying what the errors mean: what would remove them, or that nothing of ours would."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._drawing.words import count, percent
from .measurement import Output, Summary, badness
from .norms import Distance, together

CLEAR_GAIN = 0.75
"""A remedy that leaves more of an error than this has not found its cause."""
NOTICEABLE = 0.02
"""An error that is worth a second remedy, even though the first has halved it."""
LARGE = 0.1
"""An error so large that finite outputs may hide an overflow."""
NOISE, FAINT = 30, 1e-3
"""An output is negligible if each remedy leaves it so many times off, and it is so much smaller."""

FORWARD = "`precise(fn, forward=True)`"
MATMUL = '`precise` with "matmul" among its kinds'


class Row(NamedTuple):
    """One output's distances from the reference: as the program is, and under each remedy."""

    path: str
    stock: Distance
    precise: Distance
    forward: Distance
    matmul: Distance

    @property
    def distances(self) -> tuple[Distance, ...]:
        return self.stock, self.precise, self.forward, self.matmul

    @property
    def name(self) -> str:
        return self.path or "the result"


class Overflow(NamedTuple):
    dtype: np.dtype
    operation: str
    place: str

    def __str__(self) -> str:
        return f"An overflow of {self.dtype} in {self.operation} at {self.place}"


class _Errors(NamedTuple):
    """One figure for all outputs, under each remedy."""

    subject: str
    stock: float
    precise: float
    forward: float
    matmul: float


def _overall(rows: Sequence[Row]) -> tuple[_Errors, _Errors]:
    def figures(subject: str, figure: Callable[[Sequence[Distance]], float]) -> _Errors:
        return _Errors(subject, *map(figure, zip(*(row.distances for row in rows), strict=True)))

    worst = "the worst output" if len(rows) > 1 else rows[0].name
    return (
        figures(worst, lambda column: max((d.error for d in column), key=badness)),
        figures("all outputs together", lambda column: together(column).error),
    )


def outputs_of(rows: Sequence[Row]) -> list[Output]:
    """A negligible one is zero but for rounding, as the gradient of an attention key's bias is."""
    faint = max(row.stock.size for row in rows) + 2 * math.log(FAINT)

    def is_negligible(row: Row) -> bool:
        hopeless = all(d.error > NOISE and not d.overflows for d in row.distances)
        return hopeless and bool(row.stock.size < faint)

    return [Output(r.path, r.stock.error, r.precise.error, is_negligible(r)) for r in rows]


def _share(before: float, after: float) -> str:
    """How much of an error is gone, never rounded up."""
    removed = 100 * (1 - after / before)
    if removed == 100:
        return "all"
    return f"{math.floor(removed * 10) / 10:g}%" if removed >= 99 else f"{math.floor(removed)}%"


def _overflow_verdict(rows: Sequence[Row], worst: _Errors, overflow: Overflow | None) -> str:
    lost = [row for row in rows if row.stock.overflows]
    what = lost[0].name if len(lost) == 1 else count(len(lost), "output")
    start = f"{overflow or 'An overflow'} makes {what} infinite or NaN"
    remedies = {
        "`precise`": worst.precise,
        f"`forward=True` is needed: {FORWARD}": worst.forward,
        MATMUL: worst.matmul,
    }
    for remedy, error in remedies.items():
        if error <= LARGE:
            return f"{start}; {remedy} removes it, and leaves an error of {percent(error)}."
    advice = "Compute that line in float32, or scale it down."
    if any(row.precise.overflows for row in rows):
        return f"{start}, with or without `precise`. {advice}"
    return f"{start}; with `precise` the error is still {percent(worst.precise)}. {advice}"


def _verdict(worst: _Errors, whole: _Errors, overflow: Overflow | None) -> tuple[str, bool]:
    """The first line, and whether it blames an accumulation."""
    if math.isnan(worst.stock):
        return "Nothing can be compared: the outputs are not finite in float32 either.", False
    if worst.stock == 0:
        return "No error: the outputs are the same as in the reference.", False
    for subject, stock, precise, forward, _ in (worst, whole):
        if forward < precise / 2 and (precise > NOTICEABLE or precise > stock / 2):
            return (
                f"`forward=True` is needed: the error of {subject} is {percent(stock)}, "
                f"{percent(precise)} with `precise`, and {percent(forward)} with {FORWARD}."
            ), True
    for subject, stock, precise, *_ in (worst, whole):
        if precise < CLEAR_GAIN * stock:
            return (
                f"`precise` removes {_share(stock, precise)} of the error: that of {subject} goes "
                f"from {percent(stock)} to {percent(precise)}."
            ), True
    if worst.matmul < CLEAR_GAIN * worst.stock:
        return (
            f"The error comes from the weights' gradients: that of {worst.subject} is "
            f"{percent(worst.stock)}, and {percent(worst.matmul)} under {MATMUL}."
        ), True
    cause = "The error comes from rounding that no accumulation causes"
    if overflow:
        cause = f"{overflow} leaves the outputs finite, but may cause their error"
    return (
        f"{cause}: that of {worst.subject} is {percent(worst.stock)}, and "
        f"{percent(worst.precise)} with `precise`."
    ), False


def _remarks(
    rows: Sequence[Row], worst: _Errors, blamed: bool, overflow: Overflow | None
) -> Iterator[str]:
    helped = [row for row in rows if row.precise.error < row.stock.error / 2]
    if helped and not blamed:
        best = max(helped, key=lambda row: row.stock.error - row.precise.error)
        yield (
            f"`precise` does halve the error of {count(len(helped), 'output')}; that of "
            f"{best.name} goes from {percent(best.stock.error)} to {percent(best.precise.error)}."
        )
    left = min(worst.precise, worst.forward)
    if blamed and worst.matmul < worst.precise / 2 and worst.precise < CLEAR_GAIN * worst.stock:
        yield f"Under {MATMUL}, the error of {worst.subject} is {percent(worst.matmul)}."
    elif blamed and overflow:
        yield f"{overflow} leaves the outputs finite, but may make them wrong."
    elif blamed and left > NOTICEABLE:
        yield f"No accumulation causes the {percent(left)} that stays in {worst.subject}."


def summary(
    rows: Sequence[Row], overflow: Overflow | None, opaque: Collection[str], unprobed: int
) -> Summary:
    rows = sorted(rows, key=lambda row: badness(row.stock.error), reverse=True)
    outputs = outputs_of(rows)
    noise = [row for row, output in zip(rows, outputs, strict=True) if output.negligible]
    rows = [row for row, output in zip(rows, outputs, strict=True) if not output.negligible]
    worst, whole = _overall(rows)
    if any(row.stock.overflows for row in rows):
        verdict, remarks = _overflow_verdict(rows, worst, overflow), []
    else:
        verdict, blamed = _verdict(worst, whole, overflow)
        remarks = list(_remarks(rows, worst, blamed, overflow))
    if opaque:
        names = ", ".join(f"`{name}`" for name in sorted(opaque))
        verdict += f" Errors inside {names} are not seen."
        remarks.append(f"The reference too runs {names} in its own dtypes.")
    if noise:
        remarks.append(
            f"Set aside: {count(len(noise), 'output')} that float32 makes zero or nearly so, where "
            f"a relative error says nothing, such as {noise[0].name}."
        )
    if unknown := [row for row in rows if row.stock.unknown > -math.inf]:
        remarks.append(
            f"Elements of {count(len(unknown), 'output')} are not finite in float32 either, and "
            f"are left out, as in {unknown[0].name}."
        )
    if unprobed:
        remarks.append(f"No probe can reach {count(unprobed, 'accumulation')}, shown as nan.")
    everything = Output("(all together)", whole.stock, whole.precise)
    return Summary(verdict, remarks, [o for o in outputs if not o.negligible], everything)
