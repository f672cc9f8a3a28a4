"""Which arrays are forms of one array, and which are its statistics.

A *token* is a number that stands for one array. `a`, `exp(a)` and `a - a.max(1, keepdims=True)`
share one, and are called a *family*; `a.sum(1)` is a *statistic* of that family. Only an array with
two axes of one size has a family, since it alone can meet its statistic on the wrong axis.

Every array but a literal also lists the tokens of what it is `made_of`, entry by entry.
`x[:, None] / scale` and `x / scale` list the same two, so their pairs are of an array with itself.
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

Tokens = frozenset[int]
_TOKENS = itertools.count(1)
_REARRANGES = {lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p, lax.transpose_p}


class Statistic(NamedTuple):
    """A reduction, and what is computed from it element by element."""

    summed: Shape
    """The sizes of the axes that were added up, if it is a sum."""
    rooted: bool = False
    """Whether a root has been taken since, as for a standard deviation."""
    of: Tokens = frozenset()
    """The family that was reduced. The next fields are set only if there is one."""
    axes: tuple[int, ...] = ()
    """The family's axes that are left, from the end and without those of size 1: for a matrix,
    `(-2,)` after `a.sum(1)`."""
    of_squares: bool = False
    """Whether the terms were squares, as for a norm."""
    name: Tokens = frozenset()
    """Its own token. `a / d` takes it from `d`, which shows if `d` then scales it a second time."""


class Lineage(NamedTuple):
    family: Tokens = frozenset()
    squared: bool = False
    statistic: Statistic | None = None
    parents: Tokens = frozenset()
    """Families that it comes from, but is no member of: that of `a`, for `a + v` with a vector."""
    made_of: Tokens = frozenset()

    def token_sets(self) -> tuple[Tokens, ...]:
        statistic = self.statistic or Statistic(())
        return self.family, self.parents, statistic.of, statistic.name, self.made_of

    def renamed(self, names: Callable[[int], Iterable[int]]) -> "Lineage":
        """With the tokens that `names` gives in the place of each."""

        def family(tokens: Tokens) -> Tokens:
            return _newest(new for token in tokens for new in names(token))

        old = self.statistic
        statistic = old and old._replace(of=family(old.of), name=family(old.name))
        own, parents, made_of = map(family, (self.family, self.parents, self.made_of))
        return Lineage(own, self.squared, statistic, parents, made_of)


def new_token() -> Tokens:
    return frozenset([next(_TOKENS)])


def _newest(tokens: Iterable[int]) -> Tokens:
    return frozenset(sorted(set(tokens))[-MAX_TOKENS:])


def has_equal_axes(shape: Shape) -> bool:
    sizes = [size for size in shape if size != 1]
    return len(set(sizes)) < len(sizes)


def with_tokens(lineage: Lineage, shape: Shape) -> Lineage:
    """`lineage`, with tokens of its own where it needs some and has none."""
    if not lineage.family and has_equal_axes(shape):
        lineage = lineage._replace(family=new_token())
    return lineage if lineage.made_of else lineage._replace(made_of=new_token())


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
    """The lineage of an elementwise result, from the `whole` operands and the `stretched` ones.

    An array stays in its family only if all that is stretched over it is its own statistic.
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
    op: Op, out: Shape, lineages: Sequence[Lineage], sizes: Sequence[Size] | None, was_sorted: bool
) -> Lineage:
    """The lineage of the result of `op` that has the shape `out`, without new tokens yet.

    Args:
        sizes: For an elementwise operation, how many elements each operand had before it was
            stretched; 1 for a constant.
        was_sorted: Whether the first operand has been sorted in this call, as for a median.
    """
    if op.primitive in REDUCTIONS:
        return _reduced(op, lineages[0], reduced_axes(op))
    if op.primitive is lax.gather_p and was_sorted and len(op.operands[1].shape) == 1:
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
        if sizes is None and op.primitive not in _REARRANGES - {lax.transpose_p}:
            statistic = Statistic(statistic.summed)  # its axes may have moved
        rooted = op.primitive in (lax.sqrt_p, lax.rsqrt_p, lax.pow_p) or any(
            s.rooted for s in statistics
        )
        of_squares = any(s.of_squares for s in statistics)
        result = result._replace(statistic=statistic._replace(rooted=rooted, of_squares=of_squares))
    if sizes is not None or op.primitive in _REARRANGES:
        result = result._replace(made_of=_newest(t for x in lineages for t in x.made_of))
    return result
