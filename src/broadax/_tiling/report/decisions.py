"""What becomes of each large array, and why, in the user's words."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from math import prod
from statistics import fmean
from typing import Any, NamedTuple

from jax import lax

from ..._drawing.words import place
from ..._integers.arguments import Shape
from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.locations import place_of
from ..._jaxpr.parameters import Eqn, name_of
from ..._jaxpr.primitives import piece_p, primitive
from ..analysis.bulk import bulk_signature
from ..analysis.random_bits import draw_p, is_counted
from ..analysis.rules import GROWTH, LAYER_WIDTH, depth_of, is_costly
from ..analysis.signatures import is_move, signature_of
from ..ir.jobs import Axes, extent
from ..ir.loops import Nest, Skips, loops_in, placed
from ..markers import stored_p
from ..options import Options, early_setting
from ..targets.target import bounds_at

RETURNED = "is returned"
LAYER = "is a layer's or a solver's result, and would be computed twice; pass `max_bytes`"
SMALL_LAYER = "is a layer's result, and too small to tile by default; pass `max_bytes`"
FASTER = "is faster stored than computed again for each tile"
SAVED = "is kept for the backward pass"
UNSEEN = "grows too little at each step to be looked at; pass a smaller `max_bytes`"
CROSSED = "meets one of its own elements after control flow or a collective, so it is computed once"


class Decision(NamedTuple):
    """About `value`, and the values of about its size that `ops` make."""

    value: Value
    ops: Sequence[Op]
    cause: str | Value | None
    """`None` if it is tiled. Otherwise a reason, or the stored value that is to blame."""
    tile: Shape | None = None
    passes: int = 0
    skips: Sequence[Skips | None] = ()
    """Those of each pass."""

    @property
    def share(self) -> float:
        """Of its elements that a pass computes, on average. Masks from data may leave fewer."""
        return fmean(x.share if x else 1 for x in self.skips or [None])

    @property
    def saving(self) -> str:
        """What it skips, as words that follow its tiles."""
        if not any(self.skips):
            return ""
        share = f"{self.share:.0%} of it" if self.share < 1 else "what the masks leave"
        by_data = self.share < 1 and any(x and x.reads_data for x in self.skips)
        return f", computing {'up to ' * by_data}{share}"


def tiled(value: Value, axes: Axes, nests: Collection[Nest]) -> Decision:
    """The decision to tile `value` in these `nests`. For a sweep, the tile is one fold."""
    places = []
    for nest in nests:
        folds = {x.dim: x.block // x.sweep.folds for x in loops_in(nest.steps) if x.sweep}
        for job, sizes in placed(nest.steps):
            places.append((job, {dim: folds.get(dim, n) for dim, n in sizes.items()}))
    making = [sizes for job, sizes in places if job.results[0].value in job.region.values]
    blocks = making or [sizes for _, sizes in places]
    tiles = (tuple(extent(axis, sizes) for axis in axes) for sizes in blocks)
    ops = list(dict.fromkeys(job.op for job, _ in places))
    return Decision(value, ops, None, min(tiles, key=prod), len(nests), [x.skips for x in nests])


def named(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def at(eqn: Eqn) -> str:
    if eqn.primitive is piece_p:
        return at(eqn.params["jaxpr"].eqns[-1])
    name = "checkpoint" if eqn.primitive is primitive("remat2") else name_of(eqn)
    return f"`{name}` at {place(*place_of(eqn))}"


def beside(value: Value, reason: str) -> str:
    """The reason of an array that stays because `value` does, for its own `reason`."""
    where = f", made by {at(value.maker.eqn)}" if isinstance(value.maker, Op) else ""
    return f"is not much larger than {named(value)}{where}, which {reason}"


def why_uncut(value: Value) -> str:
    """The reason of a value that no dim suits."""
    for op in value.reader_ops:
        labels = (x := signature_of(op)) and x.operands[op.operands.index(value)]
        if labels and not is_move(op) and all(label is None for label in labels):
            return f"is read whole by {at(op.eqn)}"
    return "has no axis that all its steps can be cut along"


def reason_of(decision: Decision, options: Options) -> str | None:
    """It reads on from the array's name: "is read whole by `cholesky` at gp.py:21"."""
    value, ops, cause, *_ = decision
    if not isinstance(cause, Value):
        return cause
    is_own = cause is value or cause.maker in ops
    if is_own and (reason := _why_whole(cause, options)):
        return reason
    for x in _alike_before(cause):
        if reason := _why_made_whole(x, options):
            return reason if x is value else beside(x, reason)
    if cause is not value:
        return beside(cause, "is stored anyway")
    if any(x.size >= GROWTH * value.size for x in value.made_from):
        return f"is the result of {at(value.op.eqn)} on a larger array"
    return "is not much larger than the arrays that it is computed from"


def _alike_before(value: Value) -> list[Value]:
    """It, and the values of about its size that it follows from, the earliest first."""

    def before(x: Value) -> list[Value]:
        return [y for y in x.made_from if GROWTH * y.size > value.size > y.size / GROWTH]

    return sorted((x for x in flood([value], before) if x.maker), key=lambda x: x.op.number)


def _why_made_whole(value: Value, options: Options) -> str | None:
    op = value.op
    if op.primitive is stored_p:
        return CROSSED
    if op.primitive is draw_p and not is_counted(op):
        return f"is drawn whole by {at(op.eqn)}: only the partitionable threefry draws by tile"
    if op.primitive is not draw_p and (whole := _as_a_whole(op, options)):
        return f"is made {whole}"
    has_grown = all(GROWTH * x.size <= value.size for x in op.operands)
    is_layer = has_grown and (depth_of(op) >= LAYER_WIDTH or is_costly(op))
    if not is_layer or options.max_bytes is not None:
        return None
    is_small = depth_of(op) and value.footprint <= early_setting(options).target.bounds.layer
    return SMALL_LAYER if is_small else LAYER


def _as_a_whole(op: Op, options: Options) -> str | None:
    """The words for an operation that no tile runs."""
    if signature_of(op) or bulk_signature(op, early_setting(options).target.bounds):
        return None
    advice = "; pass a smaller `max_bytes`" if bulk_signature(op, bounds_at(0)) else ""
    return f"whole by {at(op.eqn)}{advice}"


def _why_whole(value: Value, options: Options) -> str | None:
    for reader in value.reader_ops:
        if reader.primitive is stored_p:
            return CROSSED
        if whole := _as_a_whole(reader, options):
            return f"is read {whole}"
    if len(value.reader_ops) < len(value.readers):
        return options.exit_of(value.op.eqn) or RETURNED
    return None


def other_chains(
    ops: Iterable[Op], decisions: Sequence[Decision], least: int, options: Options
) -> Iterator[Decision]:
    """One for each chain of values that `ops` store, over `least` bytes, and not yet decided on.

    A chain goes on while the size stays. It is named for its first value. What is only returned
    is no intermediate.
    """

    def is_returned(value: Value) -> bool:
        later = [x for op in value.reader_ops for x in op.results if is_move(op)]
        return _why_whole(value, options) == RETURNED or any(map(is_returned, later))

    results = (x for op in ops for x in op.results if x.footprint > least)
    large = {x: None for x in results if not is_returned(x)}

    def onward(value: Value) -> list[Value]:
        near = *value.made_from, *(x for op in value.reader_ops for x in op.results)
        return [x for x in near if x in large and x.size == value.size and _links(x, value)]

    decided = (x for each in decisions if each.cause for x in _values_of(each) if x in large)
    seen = flood(decided, onward)
    for value in large:
        if value not in seen and (not is_move(value.op) or _why_whole(value, options)):
            seen |= flood([value], onward)
            yield Decision(value, (), value)


def _values_of(decision: Decision) -> list[Value]:
    return [decision.value, *(x for op in decision.ops for x in op.results)]


def _links(a: Value, b: Value) -> bool:
    later = max(a.op, b.op, key=lambda op: op.number)
    return later.primitive is not lax.dot_general_p and signature_of(later) is not None
