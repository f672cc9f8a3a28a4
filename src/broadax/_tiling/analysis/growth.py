"""Finding the large values that need never be stored.

A value is *virtual* if it has grown from much smaller arrays, and only operations that can run on a
tile read it. A *view* only repeats a stored array, or counts along an axis, and costs nothing. Both
can be computed again wherever they are needed.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property

from jax import lax

from ..._arrays.sharding import may_be_sharded
from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.primitives import primitives
from ..._views.primitives import read_p
from ..targets.target import MINOR, Bounds
from . import rules
from .rules import BROADCASTS, GROWTH, JOINS_ARRAYS, KEEP_VIEWS, RANKINGS, depth_of
from .signatures import ACCUMULATIONS, ELEMENTWISE, REDUCERS, RESHAPES, SIGNATURES, is_move

_PAIRINGS = ELEMENTWISE | JOINS_ARRAYS
"""If such an operation grows, each of its elements or rows is for one pair."""
_PLACED = {lax.pad_p: 0, lax.dynamic_update_slice_p: 1, lax.scatter_p: 2}
"""These put one of their operands into a larger array. If that is a view, they pair it too."""
_RESIZES = primitives("concatenate pad slice split")
_KEEP_PARTS = ELEMENTWISE | _RESIZES
_CHEAP = KEEP_VIEWS | BROADCASTS | REDUCERS.keys() - primitives("dot_general gather top_k")


def is_table(value: Value) -> bool:
    """Whether a gather or windows read each element several times, or several are added to each.

    Such as the points of a neighbour list, or their gradient: any tile may need any of them.
    """
    gathers = (op for op in value.reader_ops if op.primitive in (lax.gather_p, read_p))
    picked = [op.results[0] for op in gathers if op.operands[0] is value]
    if value.made_by in ACCUMULATIONS:
        picked.append(value.made_from[-1])
    return any(rules.has_grown(x.size, value.size) for x in picked)


class Growth:
    """Sorts the results of `ops`. Only `known` operations can run on a tile, and a value that is
    `stored` is not virtual.

    Attributes:
        views, virtual: As above.
        grown: The virtual values that are large by themselves, and not by a large operand.
        layers: The virtual values that are the results of layers.
        lazy: Large values that follow cheaply from the arguments, as `keys / 8` does. A tile
            computes its share of them, so that they are no copy of a whole operand. A mesh has
            none: a weight would be gathered before its cast to 16 bits, and for each pass.
        kept: The values that would be virtual if they were not stored.
        unstored: The inputs that XLA may compute where they are read.

    The inputs that are `fixed` are the same in each step of a loop. One copy of them serves all
    steps, so `exp(g - cost)` has grown from `g` alone.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        known: Callable[[Op], bool],
        bounds: Bounds,
        stored: Callable[[Value], bool],
        unstored: Collection[Value] = (),
        with_layers: bool = True,
        fixed: Collection[Value] = (),
    ) -> None:
        self.views: set[Value] = set()
        self.virtual: set[Value] = set()
        self.grown: set[Value] = set()
        self.layers: set[Value] = set()
        self.lazy: set[Value] = set()
        self.kept: list[Value] = []
        self.known, self.unstored = known, unstored
        self._bounds, self._stored, self._with_layers = bounds, stored, with_layers
        self._sources: dict[Value, int] = {}
        """For each view and virtual value, the size of the largest stored array behind it."""
        self._pairs: set[Value] = set()
        """The virtual values that come from a broadcast of one array against another."""
        self._repeats: set[Value] = set()
        """The virtual values that only rearrange a view, as the result of `jnp.repeat` does."""
        self.ops, self._fixed = ops, set(fixed)
        for op in filter(known, ops):
            self._visit(op)

    @cached_property
    def _ranked(self) -> set[Value]:
        return _scores(self.ops, self._bounds.least // MINOR)

    @cached_property
    def _multiplied(self) -> set[Value]:
        return _multiplied(self.ops)

    @cached_property
    def _before_stored(self) -> set[Value]:
        """The values from which a stored one of their size follows, with no matmul between."""

        def before(value: Value) -> list[Value]:
            sources = value.made_from if value.maker and not depth_of(value.op) else []
            return [x for x in sources if x.size == value.size]

        stored = filter(self._stored, (x for op in self.ops for x in op.results))
        return flood((x for value in stored for x in before(value)), before)

    @cached_property
    def _parts(self) -> set[Value]:
        return _parts(self.ops, self._bounds.least)

    def source(self, value: Value) -> int:
        """The size of the largest stored array behind it."""
        return self._sources.get(value) or value.size

    def _visit(self, op: Op) -> None:
        arrays = [value for value in op.operands if value.shape]
        sources = list(map(self.source, arrays))
        # Virtual values that are joined have grown already, each from its own sources.
        source = rules.source_of(op.primitive if self.virtual.isdisjoint(arrays) else None, sources)
        if self._fixed and all(x in self._fixed or x.is_literal for x in op.operands):
            self._fixed.update(op.results)
        elif self._fixed and op.primitive in ELEMENTWISE:
            source = max((self.source(x) for x in arrays if x not in self._fixed), default=1)
        size = max((x.size for x in op.results), default=0)
        inherited = max((x.size for x in arrays if x in self.virtual), default=0)
        if op.primitive is lax.iota_p:
            source = op.results[0].shape[op.eqn.params["dimension"]]
        repeats = self.views.issuperset(arrays) and rules.has_grown(size, source)
        repeats |= op.primitive in BROADCASTS and not inherited
        if repeats and rules.may_be_view(op.primitive, len(arrays)):
            self.views.update(op.results)
            self._sources.update(dict.fromkeys(op.results, source))
            return
        nbytes = max((x.footprint for x in op.results), default=0)
        if inherited and op.primitive in _KEEP_PARTS and self._parts.intersection(op.results):
            grows, stays = rules.has_grown(size, source), True
        elif nbytes * MINOR <= self._bounds.least:
            return
        elif inherited:
            grows, stays = self._follows(op, size, nbytes, source, inherited)
        else:
            grows = stays = rules.has_grown(size, source) or self._makes_scores(op, size)
        if not stays or (nbytes <= self._bounds.room and any(map(is_table, op.results))):
            if not inherited and nbytes > self._bounds.tile and self._is_lazy(op):
                self.lazy.update(op.results)
            return
        of_views = self._repeats.issuperset(self.virtual.intersection(arrays))
        pairs = not self._pairs.isdisjoint(arrays) or (of_views and self._is_pairing(op))
        layer = not pairs and rules.is_layer(depth_of(op), size, max(source, inherited))
        layer = layer and self._ranked.isdisjoint(op.results)
        is_bulk = op.primitive not in SIGNATURES and rules.is_costly(op)
        if any(map(self._stored, op.results)):
            self.kept += op.results
        elif not (layer or is_bulk) or (
            self._with_layers and (is_bulk or nbytes > self._bounds.layer)
        ):
            self._sources.update(dict.fromkeys(op.results, source))
            self.virtual.update(op.results)
            self.grown.update(op.results if grows else ())
            self.layers.update(op.results if layer or is_bulk else ())
            self._pairs.update(op.results if pairs else ())
            self._repeats.update(op.results if of_views and is_move(op) else ())

    def _is_pairing(self, op: Op) -> bool:
        if op.primitive not in _PLACED:
            return op.primitive in _PAIRINGS
        placed = op.operands[_PLACED[op.primitive]]
        return placed in self.views or placed in self._repeats

    def _makes_scores(self, op: Op, size: int) -> bool:
        """*Scores*, as `q @ keys.T`, differ from a layer: they are ranked, or feed no matmul."""
        return rules.may_be_scores(op.primitive, size, list(map(self.source, op.operands))) and (
            op.results[0] in self._ranked or op.results[0] not in self._multiplied
        )

    def _follows(
        self, op: Op, size: int, nbytes: int, source: int, inherited: int
    ) -> tuple[bool, bool]:
        """For a reader of a virtual value: whether its result has grown, and whether it is virtual.

        A sum over the features of each pair leaves the pairs. One over a long axis is a sink.
        """
        lost = depth_of(op) or inherited / size
        if size < inherited and lost**2 > size:
            return False, False
        grows = rules.has_grown(size, source)
        if op.primitive is lax.dot_general_p:
            # It gives a total, unless it makes pairs or scores, or a chain goes on from it. Without
            # `max_bytes`, that chain has to keep its size.
            of_pairs = not self._pairs.isdisjoint(op.operands)
            goes_on = GROWTH * size > inherited or not self._bounds.are_defaults
            goes_on = goes_on and op.results[0] not in self._before_stored
            grows &= of_pairs or goes_on or op.results[0] in self._ranked
            return grows, grows
        return grows, grows or size >= inherited or nbytes > self._bounds.tile

    def _is_lazy(self, op: Op) -> bool:
        def is_at_hand(x: Value) -> bool:
            if x in self.views:
                return all(map(is_at_hand, x.made_from))
            is_argument = not x.made_from and x not in self.unstored
            return is_argument or x in self.lazy or x.footprint <= self._bounds.tile

        shapes = {tuple(n for n in x.shape if n != 1) for x in (*op.operands, *op.results)}
        cheap = op.primitive in _CHEAP or (op.primitive in RESHAPES and len(shapes) == 1)
        cheap &= not may_be_sharded(op.results[0].var.aval)
        return cheap and all(map(is_at_hand, op.operands)) and not self._stored(op.results[0])


def _scores(ops: Sequence[Op], least: int) -> set[Value]:
    """The values over `least` bytes in each chain of about one size that is ranked, as by `max`.

    The backward pass of a softmax is such a chain too, though its maximum may be stored already.
    """

    def alike(value: Value) -> Iterator[Value]:
        for op in (*value.reader_ops, value.maker):
            if isinstance(op, Op) and op.primitive is not lax.dot_general_p:
                yield from (x for x in (*op.operands, *op.results) if is_like(x, value))

    def is_like(x: Value, y: Value) -> bool:
        return x.size < GROWTH * y.size and y.size < GROWTH * x.size

    def ranks(op: Op, x: Value) -> bool:
        if op.primitive is not lax.exp_p:
            return any(is_like(x, y) for each in rules.held_in(op, RANKINGS) for y in each.operands)
        is_shifted = x.made_by is lax.sub_p
        return is_shifted and x.made_from[1].size < x.size

    large = ((op, x) for op in ops for x in op.operands if x.footprint > least)
    return flood((x for op, x in large if ranks(op, x)), alike)


def _multiplied(ops: Sequence[Op]) -> set[Value]:
    """The values that go into a matmul, at once or after operations that keep their size."""

    def before(value: Value) -> list[Value]:
        sources = value.made_from if value.maker and not depth_of(value.op) else []
        return [x for x in sources if x.size <= GROWTH * value.size]

    return flood((x for op in ops if depth_of(op) for x in op.operands), before)


def _parts(ops: Sequence[Op], least: int) -> set[Value]:
    """The values that are joined or padded into one of over `least` bytes, however small they are.

    An `associative_scan` halves its arrays down to one element, and then builds them up again.
    """

    def before(value: Value) -> list[Value]:
        sources = value.made_from if value.made_by in _KEEP_PARTS else []
        return [x for x in sources if value.made_by in _RESIZES or x.size == value.size]

    joins = (op for op in ops if op.primitive in (lax.concatenate_p, lax.pad_p))
    return flood(
        (x for op in joins if op.results[0].footprint > least for x in op.operands), before
    )
