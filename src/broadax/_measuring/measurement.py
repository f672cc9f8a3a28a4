"""`Measurement`: what `measure` found, as data, as text and as HTML."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._drawing import bars
from .._drawing.markup import html_prose, html_row, html_table, html_text, text_table
from .._drawing.words import count, percent, place, source_line

MAX_OUTPUTS, MAX_SITES = 10, 8
"""How many rows of each are printed."""
MAX_PATH, MAX_SOURCE = 64, 44
"""How many characters of each are printed."""


@dataclass(frozen=True)
class Output:
    """One float array that a function returns.

    Attributes:
        path: Its place in the result, as `jax.tree_util.keystr` writes it.
        error: Its relative L2 distance from the reference. It is infinite after an overflow, and
            NaN if the reference has no finite element either.
        precise_error: The same under `precise`, with its defaults.
        negligible: Whether the verdict sets it aside, because it is zero but for rounding, as the
            gradient of an attention key's bias is. Its relative errors say nothing.
    """

    path: str
    error: float
    precise_error: float
    negligible: bool = False


@dataclass(frozen=True)
class Accumulation:
    """One sum in fewer than 32 bits.

    Attributes:
        kind: One of the kinds of `precise`, such as `"sum"`, `"scatter"` or `"carry"`.
        filename: The user's file, also when a library ran the operation.
        lineno: The line in that file.
        terms: The most terms in one total, or `None` if that is decided while it runs.
        backward: Whether it adds up gradients.
        error: The relative L2 distance of its totals from the float32 sums of the same terms, over
            all its runs. It is infinite where an overflow starts. Totals whose terms are not finite
            are left out, and with none left it is 0. It is NaN if no probe can reach the site.
    """

    kind: str
    filename: str
    lineno: int
    terms: int | None
    backward: bool
    error: float


def badness(error: float) -> float:
    """A key to sort by, in which an unknown error comes after all others."""
    return -1 if math.isnan(error) else error


class Summary(NamedTuple):
    """What is printed beside the sites."""

    verdict: str
    remarks: Sequence[str]
    ranked: Sequence[Output]
    """What the function returns or writes, worst first, less those that a remark sets aside."""
    together: Output


class _Table(NamedTuple):
    header: Sequence[str]
    """The first columns hold errors, one for each of `colours`."""
    colours: Sequence[str]
    errors: list[Sequence[float]]
    rows: list[Sequence[str]]
    more: str

    def text(self) -> str:
        rows = [(*map(percent, e), *row) for e, row in zip(self.errors, self.rows, strict=True)]
        table = text_table([self.header, *rows], right=range(len(self.colours)))
        return f"{table}\n  {self.more}".rstrip()

    def html(self) -> str:
        numbers, rest = ["text-align:right"] * len(self.colours), [""] * len(self.rows[0])
        keys = [f"text-align:right;{bars.underlined(colour)}" for colour in self.colours]
        split = len(self.colours)
        header = *self.header[:split], bars.scale(), *self.header[split:]
        rows = [html_row(header, [*keys, "vertical-align:bottom", *rest], "th")]
        for errors, row in zip(self.errors, self.rows, strict=True):
            cells = *map(percent, errors), bars.bars(errors, self.colours), *row
            rows.append(html_row(cells, [*numbers, "vertical-align:middle", *rest]))
        return html_table(rows) + html_text(self.more, "padding:0 10px 8px")


def _end_of(path: str) -> str:
    return path if len(path) <= MAX_PATH else f"...{path[3 - MAX_PATH :]}"


def _start_of(source: str) -> str:
    return source if len(source) <= MAX_SOURCE else f"{source[: MAX_SOURCE - 3]}..."


@dataclass(frozen=True, repr=False)
class Measurement:
    """What `measure` returns. It prints as a verdict and tables, and shows as HTML in a notebook.

    Attributes:
        outputs: An entry for each float array that the function returns, in the result's order.
        sites: An entry for each accumulation in fewer than 32 bits, forward ones too, worst first.
            A float32 sum is among them if its result overflows as it is cast down.
        device: The kind of device that it ran on, such as `"cpu"` or `"NVIDIA H100"`.
    """

    outputs: list[Output]
    sites: list[Accumulation]
    device: str
    _summary: Summary = field(compare=False)

    @property
    def verdict(self) -> str:
        """The first line that it prints: what causes the error, and what would remove it."""
        return self._summary.verdict

    @property
    def error(self) -> float:
        """The relative L2 error of all outputs as one vector, less the negligible ones."""
        return self._summary.together.error

    @property
    def precise_error(self) -> float:
        """The same under `precise`, with its defaults."""
        return self._summary.together.precise_error

    def _output_table(self) -> _Table:
        ranked = self._summary.ranked
        shown = [*ranked[:MAX_OUTPUTS], *[self._summary.together] * (len(ranked) > 1)]
        hidden = len(ranked) - MAX_OUTPUTS
        return _Table(
            ("error", "precise", "output"),
            (bars.ORANGE, bars.BLUE),
            [(output.error, output.precise_error) for output in shown],
            [(_end_of(output.path) or "(the result)",) for output in shown],
            f"not shown: {count(hidden, 'output')} with smaller errors" * (hidden > 0),
        )

    def _site_table(self) -> _Table:
        """One row for each line, kind and pass, with the figures of its worst site."""
        lines: dict[tuple[str, int, str, bool], list[Accumulation]] = {}
        for site in self.sites:
            lines.setdefault((site.filename, site.lineno, site.kind, site.backward), []).append(
                site
            )
        shown, hidden = list(lines.values())[:MAX_SITES], list(lines.values())[MAX_SITES:]
        return _Table(
            ("error", "accumulation", "terms", "times", "line", "source"),
            (bars.ORANGE,),
            [(worst.error,) for worst, *_ in shown],
            [
                (
                    f"{worst.kind}, {'backward' if worst.backward else 'forward'}",
                    "?" if worst.terms is None else f"{worst.terms:,}",
                    str(len(rest) + 1),
                    place(worst.filename, worst.lineno),
                    _start_of(source_line(worst.filename, worst.lineno)),
                )
                for worst, *rest in shown
            ],
            f"not shown: {count(sum(map(len, hidden)), 'accumulation')} with smaller errors"
            * bool(hidden),
        )

    def _parts(self) -> tuple[list[str], list[_Table]]:
        method = f"Relative L2 errors against float32, measured on {self.device}."
        tables = [table for table in (self._output_table(), self._site_table()) if table.rows]
        return [*self._summary.remarks, method], tables

    def __repr__(self) -> str:
        remarks, tables = self._parts()
        lines = [self.verdict, *(textwrap.fill(remark, 100) for remark in remarks)]
        return "\n\n".join(["\n".join(lines), *(table.text() for table in tables)])

    def _repr_html_(self) -> str:
        remarks, tables = self._parts()
        parts = html_prose(self.verdict, "font-weight:bold"), *map(html_prose, remarks)
        return f"<div>{''.join(parts)}{''.join(table.html() for table in tables)}</div>"
