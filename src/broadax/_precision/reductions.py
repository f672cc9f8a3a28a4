"""Finding the accumulations that are one operation."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

from jax import lax

from .._arrays.primitives import sum_p
from .._integers.arguments import Size
from .._jaxpr.graph import Link, Op, Program, Value, flood
from .._jaxpr.primitives import primitive
from .flow import COLLECTIVES, MATMULS, narrow, passed_back, rearranges
from .site import Site

Terms = Callable[[Op], Size | None]


def _sites(
    program: Program, gradients: set[Value], terms_of: dict[Any, Terms], kind: str, what: str
) -> Iterator[Site]:
    for op in program.ops:
        if op.primitive in terms_of and any(map(narrow, op.results)):
            terms = terms_of[op.primitive](op)
            if terms not in (0, 1):
                added = op.operands[2:] if op.primitive is lax.scatter_add_p else op.operands
                backward = op.backward or not gradients.isdisjoint(op.operands)
                term, total = next(p for p in zip(added, op.results, strict=False) if narrow(p[1]))
                yield Site(kind, what, op, terms, backward, term, total, [op])


def _sizes(value: Value, axes: Any) -> Size:
    return prod(value.shape[axis] for axis in axes)


def sum_terms(op: Op) -> Size:
    return _sizes(op.operands[0], op.eqn.params["axes"])


def _dividers_by_ties(op: Op) -> list[Op]:
    """If `op` counts the ties of a `max` or a `min`, the divisions that share out its gradient."""

    def makers(ops: list[Op], *wanted: Any) -> list[Op]:
        def before(value: Value) -> list[Value]:
            node = value.maker
            moved = node and (
                isinstance(node, Link)
                or node.primitive is lax.broadcast_in_dim_p
                or rearranges(node)
            )
            return node.operands if node and moved else []

        values = flood((value for op in ops for value in op.operands), before)
        return [v.maker for v in values if isinstance(v.maker, Op) and v.maker.primitive in wanted]

    tests = makers(makers([op], lax.convert_element_type_p), lax.eq_p)
    if not makers(tests, lax.reduce_max_p, lax.reduce_min_p):
        return []
    counts = flood(
        op.results,
        lambda v: (r for n in v.readers if isinstance(n, Link) or rearranges(n) for r in n.results),
    )
    return [n for v in counts for n in v.readers if isinstance(n, Op) and n.primitive is lax.div_p]


def sums(program: Program, gradients: set[Value]) -> Iterator[Site]:
    for site in _sites(program, gradients, {lax.reduce_sum_p: sum_terms}, "sum", "a sum"):
        dividers = _dividers_by_ties(site.op)
        # Forward mode divides a narrow sum by the same count, and their errors cancel.
        if dividers and all(op.backward for op in dividers):
            site = site._replace(what="a count of ties", backward=True, nodes=[site.op, *dividers])
        yield site

    def own_terms(op: Op) -> Size:
        size = prod(op.results[0].shape)
        return prod(op.operands[0].shape) // size if size != 0 else 0

    for site in _sites(program, gradients, {sum_p: own_terms}, "sum", "a sum"):
        yield site._replace(narrow=False)


def scatters(program: Program, gradients: set[Value]) -> Iterator[Site]:
    def terms(op: Op) -> Size:
        """Each element of a batch has its own indices, so picking one label adds nothing."""
        indices, params = op.operands[1], op.eqn.params
        batch = params["dimension_numbers"].scatter_indices_batching_dims
        axes = [axis for axis in range(len(indices.shape) - 1) if axis not in batch]
        return 1 if params["unique_indices"] else _sizes(indices, axes)

    return _sites(program, gradients, {lax.scatter_add_p: terms}, "scatter", "a gather's gradient")


def windows(program: Program, gradients: set[Value]) -> Iterator[Site]:
    def overlap(spacing: str) -> Terms:
        def terms(op: Op) -> Size:
            params = op.eqn.params
            pairs = zip(params["window_dimensions"], params[spacing], strict=True)
            return prod(-(-size // step) for size, step in pairs)

        return terms

    running: dict[Any, Terms] = {
        lax.cumsum_p: lambda op: op.operands[0].shape[op.eqn.params["axis"]]
    }
    pooling = {
        lax.reduce_window_sum_p: overlap("base_dilation"),
        lax.select_and_scatter_add_p: overlap("window_strides"),
    }
    yield from _sites(program, gradients, running, "window", "a running sum")
    yield from _sites(program, gradients, pooling, "window", "a pooling gradient")


def collectives(program: Program, gradients: set[Value]) -> Iterator[Site]:
    def devices(op: Op, names: Any) -> Size | None:
        sizes = op.operands[0].var.aval.sharding.mesh.shape
        known = all(name in sizes for name in names)
        # One device still counts: the same code runs on more, and adding nothing costs nothing.
        return max(prod(sizes[name] for name in names), 2) if known else None

    def named(op: Op) -> Size | None:
        names = op.eqn.params.get("axes", op.eqn.params.get("axis_name"))
        return devices(op, names if isinstance(names, tuple) else (names,))

    def resharded(op: Op) -> Size | None:
        before, after = (v.var.aval.sharding.spec.unreduced for v in (*op.operands, *op.results))
        return devices(op, before - after) if before - after else 1

    terms: dict[Any, Terms] = {**dict.fromkeys(COLLECTIVES, named), primitive("reshard"): resharded}
    return _sites(program, gradients, terms, "collective", "a sum across devices")


def matmuls(program: Program, gradients: set[Value]) -> Iterator[Site]:
    def terms(op: Op) -> Size | None:
        params, (left, right, *_) = op.eqn.params, op.operands
        if op.primitive is lax.dot_general_p:
            return _sizes(left, params["dimension_numbers"][0][0])
        if op.primitive is lax.conv_general_dilated_p:
            return _sizes(right, params["dimension_numbers"].rhs_spec[1:])
        return None

    activations = passed_back(program)
    terms_of: dict[Any, Terms] = dict.fromkeys(MATMULS, terms)
    for site in _sites(program, gradients, terms_of, "matmul", "a weight's gradient"):
        if site.op.backward and site.total not in activations:
            yield site
