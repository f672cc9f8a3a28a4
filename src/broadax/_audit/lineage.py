"""Which arrays are forms of one array, and which are its statistics.

`a`, `exp(a)` and `a - a.max(1, keepdims=True)` are one *family*: they share a token. Only an array
with two axes of one size has a family, since it alone can meet its statistic on the wrong axis.

Every array but a literal also has *sources*: a token for each array whose numbers it holds, entry
by entry. `x[:, None] / scale` and `x / scale` have the same sources, so they are one array.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import NamedTuple

from jax import lax

from .._integers.arguments import Shape, Size
from .._jaxpr.graph import Op
from .axes import REDUCTIONS, reduced_axes

MAX_TOKENS = 8
"""A value keeps the newest, so that they do not pile up in a training loop."""

Family = frozenset[int]
_TOKENS = itertools.count(1)
_VIEWS = {lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p, lax.transpose_p}


class Statistic(NamedTuple):
    """A reduction, and what is computed from it element by element."""

    summed: Shape
    """The sizes of the axes that were added up, if it is a sum."""
    rooted: bool = False
    """Whether a root has been taken since."""
    of: Family = frozenset()
    """The family that was reduced. The next fields are set only if there is one."""
    axes: tuple[int, ...] = ()
    """The axes of that family which it still has, counted from the end, but for those of size 1."""
    of_squares: bool = False
    name: Family = frozenset()
    """A token that joins the family once it has been combined with this statistic."""


class Lineage(NamedTuple):
    family: Family = frozenset()
    squared: bool = False
    statistic: Statistic | None = None
    parents: Family = frozenset()
    """The families that it has left, as `a + v` leaves that of `a` if `v` is a vector."""
    sources: Family = frozenset()

    def families(self) -> tuple[Family, ...]:
        statistic = self.statistic or Statistic(())
        return self.family, self.parents, statistic.of, statistic.name, self.sources

    def renamed(self, names: Callable[[int], Iterable[int]]) -> "Lineage":
        """With the tokens that `names` gives in the place of each."""

        def family(tokens: Family) -> Family:
            return _newest(new for token in tokens for new in names(token))

        old = self.statistic
        statistic = old and old._replace(of=family(old.of), name=family(old.name))
        own, parents, sources = map(family, (self.family, self.parents, self.sources))
        return Lineage(own, self.squared, statistic, parents, sources)


def new_token() -> Family:
    return frozenset([next(_TOKENS)])


def _newest(tokens: Iterable[int]) -> Family:
    return frozenset(sorted(set(tokens))[-MAX_TOKENS:])


def has_equal_axes(shape: Shape) -> bool:
    sizes = [size for size in shape if size != 1]
    return len(set(sizes)) < len(sizes)


def founded(lineage: Lineage, shape: Shape) -> Lineage:
    """`lineage`, with tokens of its own where it needs some and has none."""
    if not lineage.family and has_equal_axes(shape):
        lineage = lineage._replace(family=new_token())
    return lineage if lineage.sources else lineage._replace(sources=new_token())


def _reduced(op: Op, source: Lineage, gone: Sequence[int]) -> Lineage:
    shape = op.operands[0].shape
    statistic = Statistic(
        tuple(shape[axis] for axis in gone) if op.primitive is lax.reduce_sum_p else ()
    )
    if source.family:
        axes = tuple(i - len(shape) for i, n in enumerate(shape) if i not in gone and n != 1)
        statistic = Statistic(
            statistic.summed, False, source.family, axes, source.squared, new_token()
        )
    return Lineage(statistic=statistic if statistic.summed or statistic.of else None)


def _combined(op: Op, whole: Sequence[Lineage], stretched: Sequence[Lineage]) -> Lineage:
    """Stretching anything but its own statistic over an array makes another array.

    So a step of `alpha = logsumexp(transitions + alpha, 1)` is no statistic of `transitions`, while
    `advantages.mean(1)` is still one for `value + advantages`.
    """
    family = frozenset().union(*(lineage.family for lineage in whole))
    parents = _newest(token for lineage in whole for token in lineage.parents)
    statistics = [x.statistic for x in stretched if x.statistic and x.statistic.of & family]
    if len(statistics) < len(stretched):
        return Lineage(parents=_newest(parents | family))
    times_itself = (
        op.primitive in (lax.mul_p, lax.dot_general_p) and len(whole) == 2 and whole[0] == whole[1]
    )
    squares = times_itself or op.primitive in (lax.square_p, lax.integer_pow_p, lax.pow_p)
    squared = squares or any(lineage.squared for lineage in whole)
    family = _newest(family.union(*(statistic.name for statistic in statistics)))
    return Lineage(family, squared and bool(family), None, parents)


def of_result(
    op: Op, out: Shape, lineages: Sequence[Lineage], sizes: Sequence[Size] | None, ranked: bool
) -> Lineage:
    """The lineage of the result of `op` that has the shape `out`, before it is `founded`.

    Args:
        sizes: For an elementwise operation, how many elements each operand had before it was
            stretched; 1 for a constant.
        ranked: Whether the first operand has been sorted in this call, as for a median.
    """
    if op.primitive in REDUCTIONS:
        return _reduced(op, lineages[0], reduced_axes(op))
    if op.primitive is lax.gather_p and ranked and len(op.operands[1].shape) == 1:
        gone = op.eqn.params["dimension_numbers"].collapsed_slice_dims
        return _reduced(op, lineages[0], gone)
    if op.primitive is lax.dot_general_p:
        (gone, _), (batch, _) = op.eqn.params["dimension_numbers"]
        if len(batch) == len(out) and list(batch) == sorted(batch):  # `vecdot(a, b)`
            return _reduced(op, _combined(op, lineages, ()), gone)
    size, result = prod(out), Lineage()
    if sizes is not None:
        pairs = list(zip(lineages, sizes, strict=True))
        whole = [lineage for lineage, n in pairs if n == size]
        result = _combined(op, whole, [lineage for lineage, n in pairs if n not in (size, 1)])
    statistics = [
        lineage.statistic
        for lineage, x, n in zip(
            lineages, op.operands, sizes or itertools.repeat(size), strict=False
        )
        if lineage.statistic
        and (op.primitive is lax.broadcast_in_dim_p or prod(x.shape) == size == n)
    ]
    if statistics:
        statistic = statistics[0]
        if sizes is None and op.primitive not in _VIEWS - {lax.transpose_p}:
            statistic = Statistic(statistic.summed)  # its axes may have moved
        rooted = op.primitive in (lax.sqrt_p, lax.rsqrt_p, lax.pow_p) or any(
            s.rooted for s in statistics
        )
        of_squares = any(s.of_squares for s in statistics)
        result = result._replace(statistic=statistic._replace(rooted=rooted, of_squares=of_squares))
    if sizes is not None or op.primitive in _VIEWS:
        result = result._replace(sources=_newest(t for x in lineages for t in x.sources))
    return result
