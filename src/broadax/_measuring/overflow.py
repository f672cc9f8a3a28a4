"""Finding the operation at which an overflow starts."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.sharding import completed
from .._integers.arguments import Shape
from .._jaxpr.graph import Op, Program, Value, flood
from .._jaxpr.replay import Cell
from .._precision.flow import narrow
from .norms import as_stored


def _is_float(value: Value) -> bool:
    inexact = value.dtype is not None and jnp.issubdtype(value.dtype, jnp.inexact)
    return inexact and not value.is_ref


def _any_not_finite(values: Sequence[Value], cells: Sequence[Cell]) -> jax.Array:
    found = jnp.asarray(False)
    for value, cell in zip(values, cells, strict=True):
        if _is_float(value):
            x = as_stored(cell.array, value.dtype) if narrow(value) else cell.array
            found |= ~jnp.all(jnp.isfinite(completed(x)))
    return found


def upstream(outputs: Iterable[Value], barriers: Container[Any] = ()) -> set[Value]:
    """The values that `outputs` are computed from, other than by way of these operations."""

    def earlier(value: Value) -> list[Value]:
        if value.is_ref:
            aliases = (alias for ref in value.sources() for alias in ref.aliases())
            nodes = [node for alias in aliases for node in (alias.maker, *alias.readers)]
        else:
            nodes = [value.maker]
        return [x for node in nodes if node and node not in barriers for x in node.operands]

    return flood(outputs, earlier)


class Overflows:
    """A `Gauge`. It counts how often results are not finite, and how often with finite operands."""

    def __init__(self, program: Program) -> None:
        self.follows: set[Op] = set()
        self.shapes: Mapping[Op, Shape] = {
            op: (2,) for op in program.ops if not op.bodies and any(map(_is_float, op.results))
        }

    def adopt(self, value: Value, cell: Cell) -> Cell:
        return cell

    def follow(self, op: Op, operands: list[Cell], results: list[Any]) -> list[Cell]:
        return [Cell(x, {}) for x in results]

    def read(self, op: Op, operands: list[Cell], results: list[Cell]) -> jax.Array:
        bad = _any_not_finite(op.results, results)
        starts = bad & ~_any_not_finite(op.operands, operands)
        return jnp.log(jnp.stack([bad, starts]).astype(np.float32))

    def origin(
        self, readings: Mapping[int, Any], outputs: Iterable[Value], hidden: bool
    ) -> Op | None:
        """The first narrow operation that overflowed on the way to `outputs`.

        Unless the overflow is `hidden`, as by `1 / inf`, nothing on that way is finite.
        """
        bad, starts = (
            {op for op in self.shapes if op.number in readings and readings[op.number][i] > -np.inf}
            for i in range(2)
        )

        finite = () if hidden else self.shapes.keys() - bad
        makers = {value.maker for value in upstream(outputs, finite)}
        ops = sorted(
            (op for op in bad & makers if isinstance(op, Op) and narrow(op.results[0])),
            key=lambda op: op.number,
        )
        # A mask's `-inf` is no overflow: it is passed on, and starts nowhere.
        first = next((op for op in ops if op in starts), None)
        return first or (ops[0] if ops and not hidden else None)
