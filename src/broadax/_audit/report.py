"""`Report`: what an audit found, as data, as text and as HTML."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from .._drawing.markup import FAULT_STYLE, html_prose, html_row, html_table, html_text, text_table
from .._drawing.words import count, place, source_line
from .._integers.arguments import Shape

MAX_ROWS = 20
"""How many rows of broadcasts a report prints."""


@dataclass(frozen=True)
class Broadcast:
    """One broadcast in a program.

    Attributes:
        operation: The operation, such as `"add"`, `"where"`, or `"broadcast"` if it stands alone.
        operand_shapes: The shapes that went in.
        shape: The shape that came out.
        filename: The user's file, also when a library ran the operation.
        lineno: The line in that file.
        backward: Whether the operation belongs to a backward pass.
    """

    operation: str
    operand_shapes: tuple[Shape, ...]
    shape: Shape
    filename: str
    lineno: int
    backward: bool


@dataclass(frozen=True)
class Finding(Broadcast):
    """A suspect broadcast or sum. It has the attributes of a `Broadcast`, and:

    Attributes:
        rule: `"outer"`, `"misaligned"`, `"ambiguous"`, `"collapsed"` or `"low-precision-sum"`.
        message: What is wrong, and how to fix it.
        library: The installed function that holds the operation, if it is not on the line itself.
        origins: For each of `operand_shapes`, the `(filename, lineno)` of the user's line that gave
            the operand its shape. It is `None` for an argument, and for an array that a watch has
            not seen being made.
    """

    rule: str
    message: str
    library: str | None = None
    origins: tuple[tuple[str, int] | None, ...] = field(default=(), compare=False)


def origins_in_words(finding: Finding) -> list[str]:
    """A line for each operand but the scalars. A narrow sum has no stray axis to look for."""
    if finding.rule == "low-precision-sum":
        return []

    def words(origin: tuple[str, int] | None) -> str:
        if origin is None:
            return "an input"
        is_own_line = origin == (finding.filename, finding.lineno)
        source = "" if is_own_line else source_line(*origin)
        return f"from {place(*origin)}" + f": {source}" * bool(source)

    pairs = zip(finding.operand_shapes, finding.origins, strict=False)
    return [f"{shape} is {words(origin)}" for shape, origin in pairs if shape]


def _place(entry: Broadcast) -> str:
    return place(entry.filename, entry.lineno)


def _shapes(entry: Broadcast) -> str:
    return f"{', '.join(map(str, entry.operand_shapes))} -> {entry.shape}"


def _ratios(entry: Broadcast) -> tuple[int, int]:
    """The result's size over its largest operand's, and over its smallest's; 0 if unknown."""
    sizes = [prod(shape) for shape in (entry.shape, *entry.operand_shapes)]
    if not all(type(size) is int and size for size in sizes):
        return 0, 0
    return sizes[0] // max(sizes[1:]), sizes[0] // min(sizes[1:])


@dataclass(frozen=True, repr=False)
class Report:
    """What `audit` and `watch` give. It prints as a table, and shows as HTML in a notebook.

    Attributes:
        broadcasts: Every broadcast, in program order. From `watch`: one for each line and
            operation, and none of a scalar.
        findings: The suspect broadcasts in program order, and then the narrow sums, longest first.
        operations: How many operations were read. If there are none, no finding means nothing. A
            watch counts those of a jitted function at each call.
    """

    broadcasts: list[Broadcast]
    findings: list[Finding]
    operations: int = field(default=0, compare=False)

    def _headline(self) -> str:
        found = (
            f"{count(len(self.findings), 'finding')}, {count(len(self.broadcasts), 'broadcast')}"
        )
        return f"{found}, {count(self.operations, 'operation')} read"

    def _folded_findings(self) -> list[tuple[str, str, list[str], str]]:
        """A title, the source line, the origins and the message, once for each rule and line."""
        lines: dict[tuple[str, str, int], list[Finding]] = {}
        for finding in sorted(self.findings, key=lambda f: f.rule == "low-precision-sum"):
            lines.setdefault((finding.rule, finding.filename, finding.lineno), []).append(finding)
        return [
            (
                f"{first.rule}  {_place(first)}  {_shapes(first)}"
                + f"  ({len(rest) + 1} times)" * bool(rest),
                source_line(first.filename, first.lineno),
                origins_in_words(first),
                first.message,
            )
            for first, *rest in lines.values()
        ]

    def _table(self) -> tuple[list[Sequence[str]], str]:
        """The broadcasts by growth under a header, and a line about those left out."""
        counts = Counter(self.broadcasts)
        rows: list[Sequence[str]] = [("growth", "stretch", "times", "line", "operation", "shapes")]
        for entry in sorted(counts, key=_ratios, reverse=True)[:MAX_ROWS]:
            ratios = (f"{ratio}x" if ratio else "-" for ratio in _ratios(entry))
            operation = entry.operation + " (backward)" * entry.backward
            rows.append((*ratios, str(counts[entry]), _place(entry), operation, _shapes(entry)))
        hidden = len(counts) - MAX_ROWS
        return rows if counts else [], f"and {hidden} more rows; see `broadcasts`" * (hidden > 0)

    def __repr__(self) -> str:
        findings = (
            "\n".join(
                [
                    title,
                    *[f"    {source}"] * bool(source),
                    *(f"  {origin}" for origin in origins),
                    textwrap.fill(message, 96, initial_indent="  ", subsequent_indent="  "),
                ]
            )
            for title, source, origins, message in self._folded_findings()
        )
        rows, more = self._table()
        parts = self._headline(), *findings, text_table(rows, right=range(3)), more
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        parts = [html_text(self._headline(), "font-weight:bold")]
        for title, source, origins, message in self._folded_findings():
            parts += [
                html_text(title, f"font-family:monospace;padding:2px 10px;{FAULT_STYLE}"),
                html_text(source, "font-family:monospace;padding:0 30px"),
                *(html_text(line, "font-family:monospace;padding:0 10px") for line in origins),
                html_prose(message, "padding:0 10px 8px"),
            ]
        rows, more = self._table()
        styles = ["text-align:right"] * 3 + [""] * 3
        table = [html_row(row, styles, "td" if i else "th") for i, row in enumerate(rows)]
        return f"<div>{''.join(parts)}{html_table(table)}{html_text(more)}</div>"
