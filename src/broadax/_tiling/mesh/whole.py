"""Lowering a run's operations on whole arrays, as stock JAX does, each only when it is wanted."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from jax import lax
from jax.interpreters import mlir

from ..._compat import SCATTERS_PADDING, lowered_as_it_is
from ..._jaxpr.equations import assembled
from ..._jaxpr.graph import Op, Value, flood
from ..analysis.signatures import SCATTERS
from .shardings import Shardings

_AT_RISK = {lax.slice_p, *(SCATTERS if SCATTERS_PADDING else ())}


class Whole(NamedTuple):
    context: mlir.LoweringRuleContext
    known: dict[Value, Any]
    """MLIR's value for each input, and for each result so far."""
    shardings: Shardings | None = None
    """If given, XLA's partitioner is steered around its faults with padded shards."""

    def lower(self, ops: Sequence[Op]) -> None:
        """Lowers `ops` anew, and what they need if it is not yet `known`."""

        def missing(op: Op) -> Iterable[Op]:
            return (x.op for x in op.operands if x.maker and x not in self.known)

        ops = sorted(flood(ops, missing), key=lambda op: op.number)
        for risky, alike in groupby(ops, lambda op: op.primitive in _AT_RISK and op):
            stretch = list(alike)
            made = dict.fromkeys(x for op in stretch for x in op.results)
            read = (x for op in stretch for x in op.operands if not (x.is_literal or x in made))
            inputs = {x: self.known[x] for x in read}
            if risky and self.shardings:
                arrays = self._steered(risky, inputs, self.shardings)
            else:
                arrays = self._lowered(inputs, stretch, list(made))
            self.known.update(zip(made, arrays, strict=True))

    def _steered(self, op: Op, inputs: dict[Value, Any], shardings: Shardings) -> Sequence[Any]:
        """To the partitioner `x[:, :-1]` is `x` itself if their shards have one shape. Where it has
        to gather both, it then takes one for the other. A constraint keeps them apart."""
        constrained, count = shardings.constrained, shardings.mesh.size
        if op.primitive is lax.slice_p:
            return [
                constrained(self.context, *op.results, *self._lowered(inputs, [op], op.results))
            ]
        for x in (x for x in op.operands[1:] if any(n % count for n in x.shape)):
            inputs[x] = constrained(self.context, x, inputs[x], evenly=True)
        return self._lowered(inputs, [op], op.results)

    def arrays(self, values: Sequence[Value]) -> Sequence[Any]:
        self.lower([x.op for x in values if x.maker and x not in self.known])
        return self._lowered({x: self.known[x] for x in values if not x.is_literal}, (), values)

    def _lowered(
        self, inputs: dict[Value, Any], ops: Sequence[Op], outputs: Sequence[Value]
    ) -> Any:
        jaxpr = assembled([x.var for x in inputs], [x.eqn for x in ops], [x.var for x in outputs])
        return lowered_as_it_is(self.context, jaxpr, list(inputs.values()))
