"""Tracing a call whose arguments and results mix arrays with anything else."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from .._compat import open_jaxpr
from .walker import forwarded_inputs


def _is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSU"  # a batch may carry its file names
    return isinstance(x, jax.Array | jax.core.Tracer | jax.ShapeDtypeStruct)


class _Static:
    """A leaf that is no array, as part of a cache key. 1, 1.0 and True are different keys."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._hash, self._snapshot = hash(value), value
        except TypeError:  # mutable, so compare with what it was
            self._hash, self._snapshot = hash(type(value)), copy.deepcopy(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _Static) or type(self.value) is not type(other.value):
            return False
        try:
            return self._snapshot is other._snapshot or bool(self._snapshot == other._snapshot)
        except ValueError:  # it holds NumPy arrays, which have no one answer
            return False


def _is_nnx_object(x: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Pytree)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays.

    Flax NNX objects are kept as graphs: flattened as trees, they would untie shared weights.
    """

    tree: Any
    leaves: tuple[_Static | None, ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        supply = iter(arrays)
        leaves = [next(supply) if leaf is None else leaf.value for leaf in self.leaves]
        outer, plain, graph = self.tree.unflatten(leaves)
        objects = sys.modules["flax.nnx"].merge(*graph) if graph else {}
        nodes = {**plain, **objects}
        return outer.unflatten(nodes[i] for i in range(outer.num_leaves))


def split(tree: Any) -> tuple[list[Any], Skeleton]:
    """The arrays in `tree`, and the rest."""
    nodes, outer = jax.tree.flatten(tree, _is_nnx_object)
    objects = {i: x for i, x in enumerate(nodes) if _is_nnx_object(x)}
    plain = {i: x for i, x in enumerate(nodes) if i not in objects}
    graph = sys.modules["flax.nnx"].split(objects) if objects else ()
    leaves, inner = jax.tree.flatten((outer, plain, graph))
    static = tuple(None if _is_array(x) else _Static(x) for x in leaves)
    return [x for x in leaves if _is_array(x)], Skeleton(inner, static)


class Traced(NamedTuple):
    jaxpr: Any
    """A closed jaxpr from the arguments' arrays to the result's, which others may follow."""
    result: Skeleton
    changed: list[str]
    """The paths of the arrays in the arguments that the call replaced and did not return."""


def trace(fn: Callable[..., Any], arrays: Sequence[Any], call: Skeleton) -> Traced:
    """Trace `fn` on a copy of `(args, kwargs)`, given as `split` returns it."""
    replaced: list[tuple[str, int | None]] = []  # a path, and the number of the input that it held

    def flat(*tracers: Any) -> tuple[list[Any], Skeleton]:
        given = call.fill(tracers)
        numbers = {id(tracer): i for i, tracer in enumerate(tracers)}
        before = dict(jax.tree.leaves_with_path(given))
        outputs, result = split(fn(*given[0], **given[1]))
        returned = set(map(id, outputs))
        for path, leaf in jax.tree.leaves_with_path(given):
            old = before.get(path)
            if _is_array(leaf) and leaf is not old and id(leaf) not in returned:
                name = ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
                replaced.append((name, numbers.get(id(old))))
                outputs.append(leaf)
        return outputs, result

    closed, (_, result) = jax.make_jaxpr(flat, return_shape=True)(*arrays)
    # `nnx.jit` writes back every array, also those that merely passed through it.
    inputs = forwarded_inputs(open_jaxpr(closed))[::-1] if replaced else []
    pairs = zip(replaced[::-1], inputs, strict=False)
    return Traced(closed, result, [name for (name, old), new in pairs if old is None or old != new])
