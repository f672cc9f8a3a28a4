"""The IR as text. docs/contributing.md has examples."""

from collections.abc import Iterable
from itertools import groupby
from textwrap import shorten
from typing import Any

import numpy as np

from ..._drawing.words import count
from ..._jaxpr.graph import Op, Value
from .jobs import Dim, Sizes, Tensor
from .loops import Loop, Nest, Step, jobs_in, places_in

_LETTERS = "ijklmnpqrstuvw"


def outline(steps: Iterable[Step]) -> str:
    """The loops alone, as in "4096 by 256 (1000000 by 400)"."""
    loops = (x for x in steps if isinstance(x, Loop))
    heads = ((f"{x.dim.size} by {x.block}{_manner(x)}", outline(x.body)) for x in loops)
    return ", ".join(f"{head} ({inner})" if inner else head for head, inner in heads)


def _manner(loop: Loop) -> str:
    if skips := loop.skips:
        sizes = ", ".join(str(skips.size_of(width)) for width in skips.widths) or "the live ones"
        notes = ", by the data" * skips.reads_data + ", guarded" * skips.is_guarded
        return f", with {sizes} of {skips.columns.size} columns{notes}"
    if loop.rounds:
        return f" in {len(loop.lagged) + 1} rounds{' apart' * (loop.rounds.anchors is not None)}"
    return f" in a sweep of {count(loop.sweep.folds, 'fold')}" if loop.sweep else ""


def text_of(steps: Iterable[Op | Nest]) -> str:
    """Values are numbered, and dims get letters. The plain operations are only named."""
    lines, values, dims = list[str](), dict[Value, int](), dict[Dim, int]()

    def dim(x: Dim) -> str:
        cycle, letter = divmod(dims.setdefault(x, len(dims)), len(_LETTERS))
        return _LETTERS[letter] + "'" * cycle

    def tensor(x: Tensor) -> str:
        if x.value.is_literal:
            return str(np.asarray(x.value.var.val))
        return f"x{values.setdefault(x.value, len(values))}[{','.join(map(dim, x.dims))}]"

    def written(nest: Nest, step: Step, sizes: Sizes, loop: Loop | None) -> str:
        if isinstance(step, Loop):
            unrolled = sorted(map(dim, step.sweep.unrolled)) if step.sweep else []
            rest = f", with {','.join(unrolled)} unrolled" if unrolled else ""
            return f"{'  ' * len(sizes)}for {dim(step.dim)} by {step.block}{_manner(step)}{rest}:"
        operands, results = (", ".join(map(tensor, xs)) for xs in (step.operands, step.results))
        notes = [f"reducer: {step.reducer}"] if sizes.keys() & step.reduced else []
        notes += ["isolated"] if step.results[0].value in nest.isolated else []
        own = enumerate(loop.branches.own if loop and loop.branches else (), 1)
        notes += (f"round {number}" for number, jobs in own if step in jobs)
        comment = f"  # {', '.join(notes)}" if notes else ""
        return f"{'  ' * (len(sizes) + 1)}{results} = {step.op.name}({operands}){comment}"

    for is_plain, alike in groupby(steps, lambda step: isinstance(step, Op)):
        group: list[Any] = list(alike)
        if is_plain:
            names = shorten(", ".join(op.name for op in group), 80, placeholder=" ...")
            lines.append(f"{count(len(group), 'plain operation')}: {names}")
        for nest in () if is_plain else group:
            own = {x: None for job in jobs_in(nest.steps) for x in job.results[0].dims + job.dims}
            sizes = ", ".join(sorted(f"{dim(x)}={x.size}" for x in own))
            body = [written(nest, x.step, x.sizes, x.loop) for x in places_in(nest.steps)]
            lines += f"nest with {sizes}:", *body
    return "\n".join(lines)
