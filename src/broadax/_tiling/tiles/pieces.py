"""Running a loop on a slice of its independent axes: its body is traced again with other sizes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._compat import scan_counts
from ..._jaxpr.equations import in_place_of
from ..._jaxpr.graph import Op, Scope, Value
from ..._jaxpr.primitives import primitive
from ..analysis.bulk import Independence, independence_of
from ..analysis.signatures import PLACEMENTS
from ..ir.jobs import Job, Sizes, extent
from ..targets.target import Target

MAX_OPERATIONS = 512
"""The most that unrolling makes of a body."""


def unrolling(piece: Job, sizes: Sizes, target: Target) -> int:
    """By a power of two, so that all tiles together take no more steps than the whole loop."""
    dims, found = piece.results[0].dims, independence_of(piece.op.eqn.params["jaxpr"])
    tiles = -(-extent(dims, {}) // extent(dims, sizes))
    most = min(target.most_unrolled, MAX_OPERATIONS // max(len(found.inner_ops), 1))
    return min(1 << (tiles - 1).bit_length(), 1 << max(most.bit_length() - 1, 0))


class Piece:
    """`found` with these `sizes` for some labels. A `scan` is unrolled by `unroll` or more."""

    def __init__(
        self, found: Independence, sizes: Mapping[Any, int], on_mesh: bool, unroll: int
    ) -> None:
        self._found, self._sizes, self._unroll = found, sizes, unroll
        self._dropped = PLACEMENTS | {primitive("pvary")} if on_mesh else PLACEMENTS

    def run(self, scope: Scope, *arguments: Any) -> list[Any]:
        constants = getattr(scope.body.jaxpr, "consts", ())
        known = dict(zip((*scope.constants, *scope.inputs), (*constants, *arguments), strict=True))

        def read(values: Sequence[Value]) -> list[Any]:
            return [np.array(x.var.val, x.dtype) if x.is_literal else known[x] for x in values]

        for op in scope.ops:
            mesh = jax.sharding.get_abstract_mesh()
            with in_place_of(op.eqn), jax.sharding.use_abstract_mesh(mesh):
                known |= zip(op.results, self._results(op, read(op.operands)), strict=True)
        return read(scope.outputs)

    def _results(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if op.primitive in self._dropped:
            return operands
        if op in self._found.bodies:
            return self._control_flow(op, operands)
        params, x = dict(op.eqn.params), op.results[0]
        for key in params.keys() & {"sharding", "out_sharding"}:
            params[key] = None
        for key in params.keys() & {"shape", "new_sizes"} if x.shape else ():
            labels = (self._found.label(x, axis) for axis in range(len(x.shape)))
            new = tuple(map(self._sizes.get, labels, x.shape))
            params[key] = params[key] if new == x.shape else new
        for key in params.keys() & {"limit_indices", "slice_sizes"}:
            params[key] = tuple(map(min, params[key], operands[0].shape))
        results = op.eqn.primitive.bind(*operands, **params)
        return results if op.eqn.primitive.multiple_results else [results]  # type: ignore[no-any-return]

    def _control_flow(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        bodies, params = self._found.bodies[op], op.eqn.params
        fns = [partial(self.run, scope) for _, scope in bodies]
        if op.primitive is lax.cond_p:
            return lax.switch(operands[0], fns, *operands[1:])  # type: ignore[no-any-return]
        if op.primitive is lax.scan_p:
            return self._scan(fns[0], operands, params)
        given = [[operands[i] for i in body.takes] for body, _ in bodies]
        if op.primitive is lax.linear_solve_p:
            return fns[0](*given[0])
        count = len(op.results)
        goes_on, step = (partial(fn, *x[:-count]) for fn, x in zip(fns, given, strict=True))
        return _while(goes_on, step, operands[-count:])

    def _scan(self, body: Any, operands: list[Any], params: Any) -> Sequence[Any]:
        constants, carries = scan_counts(params)

        def step(carry: list[Any], xs: list[Any]) -> Any:
            results = body(*operands[:constants], *carry, *xs)
            return results[:carries], results[carries:]

        first, xs = operands[constants : constants + carries], operands[constants + carries :]
        unroll = params["unroll"] and max(params["unroll"], self._unroll)
        last, ys = lax.scan(step, first, xs, params["length"], params["reverse"], unroll)
        return [*last, *ys]


def _while(goes_on: Any, step: Any, first: list[Any]) -> Sequence[Any]:
    """Each example may have a condition of its own, as under `vmap`."""

    def body(carry: list[Any]) -> list[Any]:
        (go,), new = goes_on(*carry), step(*carry)
        masks = (lax.expand_dims(go, range(go.ndim, x.ndim)) for x in carry)
        return list(map(jnp.where, masks, new, carry)) if go.ndim else new

    return lax.while_loop(lambda carry: jnp.any(goes_on(*carry)[0]), body, first)
