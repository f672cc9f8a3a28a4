"""Planning loops that leave out dead blocks. See NOTE [Dead blocks].

A tile has some rows, and all the columns that count for any of them. So it runs the same jobs as a
tile of whole rows does, and a softmax still takes one pass.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from ..._jaxpr.graph import Op
from ..analysis.rules import depth_of, is_deep
from ..ir.jobs import Dim, Job, Sizes, Tensor, extent, flat, makers_in
from ..ir.loops import Gate, Loop, Pass, Skips, Step, jobs_in, places_in
from ..ir.shards import Substitution, sends_midway
from ..masks.gates import Grid
from ..targets.target import MATMUL_ROWS, Target
from .rounds import lagged_in
from .sizing import Sizing, even_block, in_pieces, inside, may_cut, row_bytes
from .work import Work

MIN_COLUMNS = 32
MAX_TILES, MAX_BLOCKS = 4096, 256
"""The most rows and columns of the table of live blocks."""
MAX_SHARE = 0.85
"""With more columns live, none is skipped."""
DATA_SHARE = 0.5
"""What a mask from data is taken to leave."""
ENOUGH = 0.25
"""If no more is left by what is known when planning, the data is not looked at."""
MAX_WIDTHS = 6
"""Each is compiled."""
_DATA_WIDTHS = 1 / 8, 1 / 4, 1 / 2, 1


class Masked(NamedTuple):
    """A pass that has gates."""

    each: Pass
    grid: Grid
    gates: tuple[Gate, ...]
    is_proved: bool


def masked(each: Pass, meetings: Collection[Op], target: Target, is_swept: bool) -> Masked | None:
    """A sweep runs along its columns, and any other pass along its rows."""
    masks = [x for job in each.jobs for x in job.operands if x.value.dtype == np.bool_]
    varying = {job.op.results[0].var.aval.mat.varying for job in each.sinks}
    if not masks or len(varying) > 1 or sends_midway(each.jobs):
        return None
    shared = (x for x in each.sinks[0].dims if all(x in job.dims for job in each.sinks))
    others = [x for x in shared if x is not each.dim and x.size >= MIN_COLUMNS]
    for other in sorted(others, key=lambda x: -x.size):
        rows, columns = (other, each.dim) if is_swept else (each.dim, other)
        if columns.mesh_axes or columns.size < MIN_COLUMNS or lagged_in(each.jobs, [each.dim]):
            continue
        grid = Grid(each.jobs, each.sinks, rows, columns)
        if gates := tuple(grid.gates(meetings)):
            return Masked(each, grid, gates, grid.is_proved(gates, not target.has_cheap_branches))
    return None


def _skips(found: Masked, blocks: tuple[int, int], widths: int) -> Skips | None:
    """With up to so many `widths`. It is `None` if too little would be skipped."""
    _, grid, gates, is_proved = found
    rows, columns, block = grid.rows, grid.columns, blocks[1]
    if not 1 < rows.tiles(blocks[0]) <= MAX_TILES or not 1 < columns.tiles(block) <= 4 * MAX_BLOCKS:
        return None
    live, count = grid.live(gates, blocks, grid.constant), columns.tiles(block)
    has_data = any(grid.constant(x) is None for x in grid.leaves(gates))
    reads_data = has_data and bool(live.mean() > ENOUGH)
    skips = Skips(
        columns, block, tuple(grid.jobs), gates, live, (), False, reads_data, not is_proved
    )
    if widths:
        stretched = replace(skips, is_one_stretch=True)
        is_gapless = not reads_data and stretched.needs(live).sum() <= 1.1 * live.sum()
        skips = replace(stretched if is_gapless else skips, widths=(count,))
        needs = np.maximum(skips.needs(live), 1)
        if reads_data:
            shares = _DATA_WIDTHS[:: 1 if widths > 3 else -2]
            chosen = {int(np.ceil(share * needs.max())) for share in shares}
        else:
            chosen = _widths(needs, widths)
        is_whole = skips.size_of(max(chosen)) == columns.size
        skips = replace(skips, widths=(*sorted(chosen), *[count] * (not (is_proved or is_whole))))
    return skips if reads_data or skips.share <= MAX_SHARE else None


def _widths(needs: np.ndarray, most: int) -> set[int]:
    """A few, so that tiles which need these many blocks compute few more."""

    def total(widths: Collection[int]) -> int:
        return int((ordered := np.sort(list(widths)))[np.searchsorted(ordered, needs)].sum())

    distinct, best = np.unique(needs), {int(needs.max())}
    for count in range(2, most + 1):
        even = np.quantile(needs, np.arange(1, count + 1) / count, method="inverted_cdf")
        options = {*map(int, even)}, *({*best, int(x)} for x in distinct)
        if total(new := min(options, key=total)) < 0.975 * total(best):
            best = new
    return best


def _blocks(size: int, least: int) -> list[int]:
    """Some that cut a dim into 8 to 128 tiles, and have so many elements if it is long enough."""
    least = min(least, max(size // 8, 1))
    return list({even_block(size, max(size // n, least)): None for n in (8, 16, 32, 64, 128)})


def in_tiles(found: Masked, sizing: Sizing, widths: int) -> Iterator[tuple[Step, ...]]:
    """The ways to run a pass so that its tiles gather their live columns."""
    (rows, jobs, sinks), grid, gates, _ = found
    unit = min(MATMUL_ROWS, max(grid.columns.size // 16, 8))
    block = unit * -(-grid.columns.size // (unit * MAX_BLOCKS))
    largest = max((x for job in jobs for x in job.results), key=lambda x: x.nbytes({}))
    outer = [x for x in largest.dims if x not in (rows, grid.columns)]
    outer = [x for x in outer if may_cut(jobs, x, [rows], {}) and not lagged_in(jobs, [x])]
    outer = [x for x in outer if all(x in job.dims for job in sinks)]
    own = {dim for x in grid.leaves(gates) for dim in x.dims}
    narrowest = row_bytes(jobs, rows, dict.fromkeys(outer, 1), sizing.written)
    has_matmul = any(is_deep(depth_of(job.op)) for job in jobs)
    heights = _blocks(rows.size, MATMUL_ROWS if has_matmul else 8)
    if heights[-1] * narrowest > sizing.tile:
        heights.append(even_block(rows.size, max(sizing.tile // narrowest, 1)))
    for height in heights:
        if not (skips := _skips(found, (height, block), widths)):
            continue
        widest = {grid.columns: skips.size_of(skips.widths[-1])}
        cut = {dim: 1 for dim in outer if dim in own and skips.reads_data}
        for dim in (dim for dim in outer if dim not in cut):
            nbytes = height * row_bytes(jobs, rows, {**widest, **cut, dim: 1}, sizing.written)
            cut[dim] = even_block(dim.size, max(sizing.tile // nbytes, 1))
        sizes = {rows: height, **{dim: n for dim, n in reversed(cut.items()) if n < dim.size}}
        body = tuple(in_pieces(job, sizing, sizes) for job in jobs)
        yield inside(
            {x: n for x, n in sizes.items() if x is not rows},
            Loop(rows, height, body, sinks, skips=skips),
        )


def in_sweeps(
    found: Masked, swept: Callable[[Pass, Sizes], tuple[Step, ...]], target: Target, widths: int
) -> Iterator[tuple[Step, ...]]:
    """The same for sweeps. `swept` makes them with blocks that are no larger than it is told."""
    each, rows, columns = found.each, found.grid.rows, found.grid.columns
    if target.has_lanes and not found.is_proved:
        return
    # Once the columns are gathered, a tile cannot count them by itself.
    counts = [x for x in each.jobs if x.op.primitive is lax.iota_p and not target.has_lanes]
    each = each._replace(jobs=tuple(job for job in each.jobs if job not in counts))
    for height in _blocks(rows.size, 512):
        width = max(height * columns.size // rows.size // 2, 8)
        steps = swept(each, {rows: height, **({columns: width} if target.has_lanes else {})})
        blocks = {x.step.dim: x.step.block for x in places_in(steps) if isinstance(x.step, Loop)}
        block = blocks[columns] if target.has_lanes else width
        if rows in blocks and (
            skips := _skips(found, (blocks[rows], block), 0 if target.has_lanes else widths)
        ):
            yield (*counts, *_changed(steps, rows, lambda x, y=skips: x._replace(skips=y)))  # type: ignore[misc]


def _changed(steps: Iterable[Step], dim: Dim, change: Callable[[Loop], Loop]) -> tuple[Step, ...]:
    """`steps`, with a `change` to their loop along `dim`."""

    def changed(x: Loop) -> Loop:
        return change(x) if x.dim is dim else x._replace(body=_changed(x.body, dim, change))

    return tuple(changed(x) if isinstance(x, Loop) else x for x in steps)


def skipping_in(steps: Iterable[Step]) -> Any:
    """The place of their loop that skips, if there is one."""
    return next((x for x in places_in(steps) if isinstance(x.step, Loop) and x.step.skips), None)


def narrowed(steps: tuple[Step, ...], widest: bool = False) -> tuple[Step, ...]:
    """Loops that skip nothing, and do as much work. Or that take as much memory, if `widest`."""
    if not (place := skipping_in(steps)):
        return steps
    skips: Skips = place.step.skips
    size = int(skips.columns.size * skips.share * (DATA_SHARE if skips.reads_data else 1))
    if widest:
        size = skips.size_of(skips.widths[-1]) if skips.widths else skips.columns.size
    narrow = Substitution({skips.columns: Dim(max(size, 1))})
    return _changed(steps, place.step.dim, lambda x: narrow(x._replace(skips=None)))


def with_columns(loop: Loop) -> list[Tensor]:
    """What a loop that skips reads from outside, and sees with fewer columns."""
    assert loop.skips
    jobs: Sequence[Job] = jobs_in(loop.body)
    made, read = makers_in(jobs), dict.fromkeys(x for job in jobs for x in job.operands)
    return [x for x in read if x not in made and loop.skips.columns in flat(x.axes)]


def gathering(steps: tuple[Step, ...]) -> Work:
    """The work of choosing the columns, for each kind of target."""
    work, place = Work(float), skipping_in(steps)
    if place and (skips := place.step.skips).widths:
        totals = [
            job.results[0] for job in place.step.sinks if skips.columns in job.results[0].dims
        ]
        moved = sum(
            extent(x.dims, place.sizes) for x in (*with_columns(place.step), *totals, *totals)
        )
        work["byte"] = 8 * (elements := place.runs * skips.share * moved)
        work["tile operand in long rows"] = elements
        work["launch"] = place.runs * (4 + 8 * skips.is_guarded + 10 * skips.reads_data)
    return work
