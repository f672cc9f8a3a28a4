"""`Plan`: what `fast` does to a function, as data, as text and as HTML."""

from dataclasses import dataclass, field

import numpy as np

from ..._drawing import bars
from ..._drawing.markup import html_prose, html_row, html_table, html_text, text_table
from ..._drawing.words import count, memory, operations, place

MAX_ROWS = 20
"""How many arrays are printed."""


@dataclass(frozen=True)
class Intermediate:
    """A large array, or a chain of arrays of its size.

    Attributes:
        shape: That of the whole array.
        dtype: The type of its elements.
        nbytes: What it takes when it is stored whole.
        filename: The user's file, also when a library ran the operation.
        lineno: The line in that file.
        library: The installed function that holds the operation, if it is not on the line itself.
        tile: The shape of its tiles, or `None` if it is left as stock JAX has it.
        reason: Why it is not tiled, or `None` if it is.
        share: How much of it is computed, from 0 to 1. That is under 1 where a mask hides whole
            tiles. A mask that depends on data may leave less when the program runs.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    nbytes: int
    filename: str
    lineno: int
    library: str | None
    tile: tuple[int, ...] | None
    reason: str | None
    share: float = 1
    # For the printed plan: words on what is skipped, and which blocks may count.
    saving: str = field(default="", kw_only=True, repr=False)
    live: np.ndarray | None = field(default=None, kw_only=True, repr=False, compare=False)

    @property
    def tiled(self) -> bool:
        """Whether it is never stored whole."""
        return self.tile is not None


def _amount(nbytes: int | None, caveat: str) -> str:
    return "an unknown amount" if nbytes is None else "up to " * bool(caveat) + memory(nbytes)


def _row(array: Intermediate) -> tuple[str, ...]:
    line = place(array.filename, array.lineno)
    outcome = f"tiled as {list(array.tile)}" if array.tile is not None else f"stays: {array.reason}"
    outcome += array.saving
    within = f" (in `{array.library}`)" if array.library else ""
    return memory(array.nbytes), f"{array.dtype}{list(array.shape)}", line, outcome + within


@dataclass(frozen=True, repr=False)
class Plan:
    """What `plan` returns. It prints as a verdict and a table, and shows as HTML in a notebook.

    Attributes:
        scratch: The bytes that each device needs under `fast` besides arguments and results, from
            XLA's memory analysis. If the compiler gives none, it is `None`, and the verdict
            says why.
        stock_scratch: The same without `fast`. It is `None` too if that does not compile.
        arrays: An entry for each large intermediate or chain of them, largest first. Those that are
            alike in all respects, as in the layers of a model, have one entry.
        device: The kind of device that it was compiled for, such as `"cpu"` or `"NVIDIA H100"`.
        peak: The bytes that each device holds under `fast`: arguments, results and scratch, less
            what is donated. It is `None` where `scratch` is.
        stock_peak: The same without `fast`.
        flops: The work of the matmuls and convolutions on each device under `fast`, at two for a
            multiply-add, with each loop's steps counted. Of a branch, the costliest side counts.
            Tiles that only a mask from data hides count too.
            It is `None` if a loop of unknown length has any, or if the program does not compile.
        stock_flops: The same without `fast`.
    """

    scratch: int | None
    stock_scratch: int | None
    arrays: tuple[Intermediate, ...]
    device: str
    peak: int | None = None
    stock_peak: int | None = None
    flops: int | None = None
    stock_flops: int | None = None
    _caveats: tuple[str, str] = field(default=("", ""), kw_only=True)
    """For each of the two programs, why its memory is missing or only an estimate."""

    def _verdict(self) -> str:
        tiled = sum(array.tiled for array in self.arrays)
        what = f"tiles {tiled or 'none'} of {count(len(self.arrays), 'large array')}"
        ours, stock = self._compared(self.scratch, self.stock_scratch)
        peak = " The peak is {}, {}.".format(*self._compared(self.peak, self.stock_peak))
        what = what if self.arrays else "finds no large array"
        names = "The program under `fast`", "Stock JAX's program"
        whose = dict(zip(names, self._caveats, strict=True))
        whose = {"Each program": self._caveats[0]} if len({*self._caveats}) == 1 else whose
        caveats = "".join(f" {program} {caveat}." for program, caveat in whose.items() if caveat)
        trades = f"{ours} of scratch on {self.device}, {stock}{self._work()}"
        return f"`fast` {what}: {trades}.{peak * (self.peak is not None)}{caveats}"

    def _compared(self, *amounts: int | None) -> tuple[str, str]:
        ours, theirs = map(_amount, amounts, self._caveats)
        is_same = ours == theirs and None not in amounts
        return ours, "as in stock JAX" if is_same else f"against {theirs} in stock JAX"

    def _work(self) -> str:
        ours, theirs = self.flops, self.stock_flops
        pairs = (ours, self.scratch), (theirs, self.stock_scratch)
        if any(flops is None and scratch is not None for flops, scratch in pairs):
            return ", for matmul work that depends on the length of a loop"
        if ours is None or not (ours or theirs):
            return ""
        if not (ours and theirs):
            stock = "" if theirs is None else f" against {operations(theirs)}"
            return f", for {operations(ours)} of matmul work{stock}"
        times = "the same" if round(ours / theirs, 2) == 1 else f"{ours / theirs:.2f} times the"
        return f", for {times} matmul work ({operations(ours)})"

    def _table(self) -> tuple[list[tuple[str, ...]], str]:
        hidden = len(self.arrays) - MAX_ROWS
        rows = [("size", "array", "line", "outcome"), *map(_row, self.arrays[:MAX_ROWS])]
        return rows, f"not shown: {count(hidden, 'smaller array')}" * (hidden > 0)

    def __repr__(self) -> str:
        rows, more = self._table()
        table = f"\n\n{text_table(rows, right=[0])}\n  {more}".rstrip()
        return self._verdict() + table * bool(self.arrays)

    def _repr_html_(self) -> str:
        most, right = max(self.scratch or 0, self.stock_scratch or 0, 1), "text-align:right"
        styles = ["", right, "vertical-align:middle", right, right]
        chart = [html_row(("", "scratch", "", "peak", "matmuls"), styles, "th")]
        for name, colour, nbytes, peak, flops in (
            ("stock JAX", bars.ORANGE, self.stock_scratch, self.stock_peak, self.stock_flops),
            ("fast", bars.BLUE, self.scratch, self.peak, self.flops),
        ):
            if nbytes is not None:
                prices = (
                    "" if peak is None else memory(peak),
                    "" if flops is None else operations(flops),
                )
                bar = bars.share(nbytes / most, colour)
                chart.append(html_row((name, memory(nbytes), bar, *prices), styles))
        parts = [html_prose(self._verdict(), "font-weight:bold"), html_table(chart)]
        if self.arrays:
            (header, *rows), more = self._table()
            styles = [f"{right};white-space:nowrap", "white-space:nowrap", ""]
            table = [html_row(header, [*styles, ""], "th")]
            for array, row in zip(self.arrays, rows, strict=False):
                mark = f"border-left:3px solid {bars.BLUE if array.tiled else bars.ORANGE}"
                live = [] if array.live is None else [bars.cells(array.live, bars.BLUE)]
                cells = *row[:-1], row[-1].replace("`", ""), *live
                table.append(html_row(cells, [*styles, mark, ""][: len(cells)]))
            parts += html_table(table), html_text(more, "padding:0 10px 8px")
        return f"<div>{''.join(parts)}</div>"
