"""The error of each accumulation: its terms are added a second time, in float32, beside it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays.primitives import as_sum_to_shape, sum_p
from .._integers.arguments import Shape
from .._jaxpr.graph import Link, Op, Program, Value, flood
from .._jaxpr.replay import Cell, bind, is_reachable
from .._precision.flow import narrow, only_moves
from .._precision.kinds import find_sites
from .._precision.reductions import sum_terms
from .._precision.site import Site
from .._precision.widening import wide_parameters
from .norms import Distance, as_stored, compare, overflows_early, together


def _sums_cast_down(program: Program) -> Iterator[Site]:
    """Sums in float32 that are cast to a dtype which may not hold them, as `jnp.sum` makes."""

    def before(value: Value) -> list[Value]:
        return value.maker.operands if value.maker and only_moves(value.maker) else []

    for op in program.ops:
        if op.primitive is not lax.convert_element_type_p or narrow(op.operands[0]):
            continue
        if narrow(total := op.results[0]) and overflows_early(total.dtype):
            makers = (value.maker for value in flood(op.operands, before))
            for maker in makers:
                if isinstance(maker, Op) and maker.primitive is lax.reduce_sum_p:
                    terms, term = sum_terms(maker), maker.operands[0]
                    yield Site(
                        "sum", "a sum", maker, terms, op.backward, term, total, [op], (), False
                    )
                    break


def sites_of(program: Program) -> list[Site]:
    """The narrow accumulations, and the wide ones whose results can overflow."""
    found = [*find_sites(program), *_sums_cast_down(program)]
    return [site for site in found if site.narrow or overflows_early(site.total.dtype)]


def _totals(site: Site) -> list[Value]:
    """The finished sums. Those of a ref are what is read from it."""
    if not site.total.is_ref:
        return [site.total]
    results = (value for node in site.nodes if isinstance(node, Op) for value in node.results)
    return [value for value in results if value.readers and value not in site.partials]


class Probes:
    """A `Gauge`. The running total of site number `i` has a float32 shadow, `shadows[i]`."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self.shadowed: defaultdict[Value, list[int]] = defaultdict(list)
        self.repeated: defaultdict[Op, list[int]] = defaultdict(list)
        self.compared: defaultdict[Op, list[tuple[int, Value]]] = defaultdict(list)
        self.follows: set[Op] = set()
        for i, site in enumerate(sites):
            for value in {*site.partials, *_totals(site)}:
                self.shadowed[value].append(i)
            for node in site.nodes:
                if isinstance(node, Op):
                    self.repeated[node].append(i)
                self.follows.add(_operation(node))
            for total in _totals(site):
                self.compared[_operation(total.maker)].append((i, total))
        self.shapes: Mapping[Op, Shape] = {
            op: (len(pairs), len(Distance._fields)) for op, pairs in self.compared.items()
        }

    def _wide(self, site: int, value: Value, cell: Cell) -> Any:
        if site in cell.shadows:
            return cell.shadows[site]
        return as_stored(cell.array, value.dtype) if narrow(value) else cell.array

    def adopt(self, value: Value, cell: Cell) -> Cell:
        return Cell(
            cell.array, {i: self._wide(i, value, cell) for i in self.shadowed.get(value, ())}
        )

    def follow(self, op: Op, operands: list[Cell], results: list[Any]) -> list[Cell]:
        cells = [Cell(x, {}) for x in results]
        for site in self.repeated.get(op, ()):
            wide = [self._wide(site, *pair) for pair in zip(op.operands, operands, strict=True)]
            if (params := as_sum_to_shape(op.eqn)) is not None:
                shadows = [sum_p.bind(*wide, **params | {"dtype": np.dtype(np.float32)})]
            else:
                shadows = bind(op.eqn, wide, wide_parameters(op.eqn))
            for cell, value, shadow in zip(cells, op.results, shadows, strict=True):
                if site in self.shadowed.get(value, ()):
                    cell.shadows[site] = shadow
        return cells

    def read(self, op: Op, operands: list[Cell], results: list[Cell]) -> jax.Array:
        cells = dict(zip(op.results, results, strict=True))
        return jnp.stack(
            [
                compare(as_stored(cells[total].array, total.dtype), cells[total].shadows[site])
                for site, total in self.compared[op]
            ]
        )

    def distances(self, readings: Mapping[int, Any]) -> list[Distance | None]:
        """For each site; `None` if it lies where a replay cannot go."""
        rows = defaultdict(list)
        for op, pairs in self.compared.items():
            for (site, _), row in zip(pairs, readings.get(op.number, ()), strict=False):
                rows[site].append(row)
        return [
            together(rows[i]).known if is_reachable(site.op) else None
            for i, site in enumerate(self.sites)
        ]


def _operation(node: Any) -> Any:
    return node.op if isinstance(node, Link) else node
