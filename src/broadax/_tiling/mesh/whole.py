"""Lowering a run's operations on whole arrays, as stock JAX does, each only when it is wanted."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from jax import lax
from jax.interpreters import mlir

from ..._compat import lowered_as_it_is
from ..._jaxpr.equations import assembled
from ..._jaxpr.graph import Op, Value, flood


class Whole(NamedTuple):
    context: mlir.LoweringRuleContext
    known: dict[Value, Any]
    """MLIR's value for each input, and for each result so far."""
    set_apart: Callable[[Value, Any], Any] = lambda _, array: array
    """For a slice. To XLA's partitioner `x[:, :-1]` is `x` itself if their shards have one shape.
    Where it has to gather both, it then takes one for the other. A constraint keeps them apart."""

    def lower(self, ops: Sequence[Op]) -> None:
        """Lowers `ops` anew, and what they need if it is not yet `known`."""

        def missing(op: Op) -> Iterable[Op]:
            return (x.op for x in op.operands if x.maker and x not in self.known)

        ops = sorted(flood(ops, missing), key=lambda op: op.number)
        for is_slice, alike in groupby(ops, lambda op: op.primitive is lax.slice_p):
            stretch = list(alike)
            made = dict.fromkeys(x for op in stretch for x in op.results)
            read = (x for op in stretch for x in op.operands if not (x.is_literal or x in made))
            arrays = self._lowered(list(dict.fromkeys(read)), stretch, list(made))
            self.known.update(
                zip(made, map(self.set_apart, made, arrays) if is_slice else arrays, strict=True)
            )

    def arrays(self, values: Sequence[Value]) -> Sequence[Any]:
        self.lower([x.op for x in values if x.maker and x not in self.known])
        return self._lowered([x for x in dict.fromkeys(values) if not x.is_literal], (), values)

    def _lowered(self, inputs: list[Value], ops: Sequence[Op], outputs: Sequence[Value]) -> Any:
        jaxpr = assembled([x.var for x in inputs], [x.eqn for x in ops], [x.var for x in outputs])
        return lowered_as_it_is(self.context, jaxpr, [self.known[x] for x in inputs])
