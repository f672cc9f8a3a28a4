"""Taking the arrays out of a pytree that mixes them with anything else, and putting them back.

Flax NNX objects are taken apart as one graph, as `nnx.jit` does it. As trees, they would lose their
shared weights and their identity.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .statics import plain_key

_ARRAY, _OBJECT = "array", "object"
_TAG = "broadax"


def is_array(x: Any) -> bool:
    """Whether to trace it. Not NumPy integers, which stand for sizes, nor arrays of file names."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSU" and not isinstance(x, np.integer | np.bool_)
    return isinstance(x, jax.Array | jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct)


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_object(x: Any) -> bool:
    return (nnx := _nnx()) is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def objects_in(tree: Any) -> list[Any]:
    return list(filter(is_object, jax.tree.leaves(tree, is_object)))


def leaves_with_paths(tree: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of `tree` and of the state of its NNX objects, with their paths as text."""
    for path, leaf in jax.tree.leaves_with_path(tree, is_object):
        is_module = is_object(leaf) and not isinstance(leaf, _nnx().Variable)
        for rest, x in jax.tree.leaves_with_path(_nnx().state(leaf) if is_module else leaf):
            yield jax.tree_util.keystr((*path, *rest)), x


def keeping_identity(linked: bool) -> AbstractContextManager[Any]:
    """Makes the NNX objects that come out of a trace be the very ones that went in, updated.

    `linked` says whether there are any. Pass it also to `split` and `fill`, on the way in and out.
    """
    return _nnx().update_context(_TAG) if linked else nullcontext()


@dataclass(frozen=True)
class _Static:
    value: Any = field(compare=False)
    key: Hashable
    plain: bool


def _static(x: Any) -> _Static:
    key = plain_key(x)
    return _Static(x, id(x) if key is None else key, key is not None)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays."""

    tree: Any
    leaves: tuple[_Static | str, ...]
    graph: Skeleton | None
    """The skeleton of its NNX objects, flattened together."""

    @property
    def statics(self) -> list[_Static]:
        own = [leaf for leaf in self.leaves if isinstance(leaf, _Static)]
        return own + (self.graph.statics if self.graph else [])

    def fill(self, arrays: Sequence[Any], linked: bool = False, inner: bool = False) -> Any:
        objects = []
        if self.graph:
            with _nnx().merge_context(_TAG if linked else None, inner) as context:
                objects = context.unflatten(*self.graph.fill(arrays[self.leaves.count(_ARRAY) :]))
        supply = {_ARRAY: iter(arrays), _OBJECT: iter(objects)}
        return self.tree.unflatten(
            leaf.value if isinstance(leaf, _Static) else next(supply[leaf]) for leaf in self.leaves
        )


def split(tree: Any, linked: bool = False) -> tuple[list[Any], Skeleton]:
    """The arrays in `tree`, and the rest."""
    leaves, structure = jax.tree.flatten(tree, is_object)
    kinds = tuple(
        _ARRAY if is_array(x) else _OBJECT if is_object(x) else _static(x) for x in leaves
    )
    arrays, objects = (
        [x for x, kind in zip(leaves, kinds, strict=True) if kind is wanted]
        for wanted in (_ARRAY, _OBJECT)
    )
    more: list[Any] = []
    graph = None
    if objects:
        with _nnx().split_context(_TAG if linked else None) as context:
            more, graph = split(context.flatten(objects, with_paths=False))
    return arrays + more, Skeleton(structure, kinds, graph)
