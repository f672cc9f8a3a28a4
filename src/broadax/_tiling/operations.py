"""Running one operation on the blocks of a tile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays.operands import accumulator, is_narrow
from .._arrays.rounding import cast
from .blocks import Block, Style, block_of, elementwise, reduced
from .schedule import Job
from .signatures import COMBINES, ELEMENTWISE, Labels, Signature, axis_of
from .totals import neutral

_SIZE_PARAMETERS = "new_sizes", "limit_indices", "slice_sizes"


class Cut(NamedTuple):
    """Where a tile lies: it takes `rows` of `length` rows, from `start` on."""

    length: int = 1
    rows: int = 1
    start: Any = 0
    fresh: Any = None
    """How many of its first rows no other tile has, if tiles overlap."""

    def shape(self, shape: Sequence[int], axis: int | None) -> tuple[int, ...]:
        return tuple(n // self.length * self.rows if i == axis else n for i, n in enumerate(shape))

    def offset(self, size: int) -> Any:
        """Where it starts on an axis of `size` elements."""
        return self.start * (size // self.length)


class Operation:
    """A job on one tile."""

    def __init__(self, job: Job, signature: Signature, style: Style, cut: Cut) -> None:
        self.op, self.label = job
        self.signature, self.style, self.cut = signature, style, cut
        self.totals = self.label is not None and self.label not in signature.results[0]
        """Whether its result is this tile's share of a total, which stays in float32."""
        self.sizes: dict[int, int] = {}
        values = *self.op.operands, *self.op.results
        for value, labels in zip(values, (*signature.operands, *signature.results), strict=True):
            pairs = zip(labels, self.shape(value.shape, labels), strict=True)
            self.sizes |= {label: n for label, n in pairs if label is not None}

    def shape(self, shape: Sequence[int], labels: Labels) -> tuple[int, ...]:
        return self.cut.shape(shape, axis_of(self.label, labels))

    def _offset(self) -> Any:
        assert self.label is not None
        return self.cut.start * (self.sizes[self.label] // self.cut.rows)

    def run(self, operands: Sequence[Block]) -> list[Block]:
        kind = self.op.primitive
        if not (self.signature.moves or kind in (*COMBINES, lax.iota_p) or kind in ELEMENTWISE):
            return self._on_arrays(operands, self.op.eqn.params)
        blocks = [b.renamed(x) for b, x in zip(operands, self.signature.operands, strict=True)]
        if self.totals and self.cut.fresh is not None:
            blocks = list(map(self._only_fresh, blocks, self.op.operands))
        if self.signature.moves:
            (result,) = blocks
        elif kind is lax.iota_p:
            result = self._iota()
        elif kind in ELEMENTWISE:
            result = elementwise(self._bind, blocks, self.sizes, self.style)
        elif kind in (lax.argmax_p, lax.argmin_p) and self.totals:
            result = self._best(*blocks)
        elif kind is not lax.dot_general_p:
            result = self._reduce(*blocks)
        elif self._is_thin(blocks):
            wide = [block.map(self._widened) for block in blocks]
            result = self._reduce(elementwise(lax.mul, wide, self.sizes, self.style))
        else:
            return self._matmul(list(map(_by_place, blocks, self.signature.operands)))
        return [_by_place(result, self.signature.results[0])]

    def _bind(self, *parts: jax.Array) -> jax.Array:
        eqn = self.op.eqn
        params = eqn.params | dict.fromkeys(eqn.params.keys() & {"sharding"})
        return eqn.primitive.bind(*parts, **params)

    def _only_fresh(self, block: Block, value: Any) -> Block:
        """`block`, with a neutral value in the rows that the next tile has too."""
        assert self.label is not None
        size = self.sizes[self.label]
        fresh = lax.iota(self.cut.fresh.dtype, size) < self.cut.fresh * (size // self.cut.rows)
        mask = block_of(fresh, self.style, 0).renamed([self.label])
        nothing = neutral(COMBINES[self.op.primitive].removeprefix("arg"), value.dtype)
        return elementwise(
            lambda x, keep: jnp.where(keep, x, nothing), [block, mask], self.sizes, self.style
        )

    def _iota(self) -> Block:
        (result,), (labels,) = self.op.results, self.signature.results
        label = labels[self.op.eqn.params["dimension"]]
        count = 1 if label is None else self.sizes[label]
        index = lax.iota(jax.dtypes.canonicalize_dtype(int), count)
        if label is not None and label == self.label:
            index += self._offset()
        return block_of(cast(index, dtype=result.dtype), self.style, 0).renamed([label])

    def _widened(self, x: jax.Array) -> jax.Array:
        dtypes = self.op.operands[0].dtype, self.op.results[0].dtype
        return cast(x, dtype=accumulator(*dtypes))

    def _reduce(self, block: Block) -> Block:
        name, dtype = COMBINES[self.op.primitive], self.op.results[0].dtype
        over = [label for label in self.sizes if label not in self.signature.results[0]]
        if name in ("argmin", "argmax") and all(self.sizes[label] == 1 for label in over):
            return block.map(lambda x: jnp.zeros_like(x, dtype))
        block = block.map(self._widened) if name in ("sum", "prod") else block
        result = reduced(name, block, over, self.sizes, self.style)
        return result if self.totals else result.map(lambda x: cast(x, dtype=dtype))

    def _best(self, block: Block) -> Block:
        """For `argmin` or `argmax`: each part is the tile's extreme, and its place on the axis."""
        assert self.label is not None
        dtype, offset = self.op.results[0].dtype, self._offset()
        places = self._reduce(block).map(lambda x: cast(x, dtype=dtype) + offset.astype(dtype))
        best = reduced(
            COMBINES[self.op.primitive].removeprefix("arg"),
            block,
            [self.label],
            self.sizes,
            self.style,
        )
        return replace(best, parts={at: (x, places.parts[at]) for at, x in best.parts.items()})

    def _is_thin(self, blocks: Sequence[Block]) -> bool:
        """Whether a matmul is best run as a product and a sum, as over three coordinates is.

        That holds if the product is no larger than one of the matmul's operands or its result.
        """
        long = {label for label, n in self.sizes.items() if n != 1}.difference(
            *(b.split for b in blocks)
        )
        arrays = *self.signature.operands, *self.signature.results
        floats = all(
            jnp.issubdtype(v.dtype, jnp.floating) for v in (*self.op.operands, *self.op.results)
        )
        plain = not isinstance(
            self.op.eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset
        )
        return self.style.max_split > 1 and floats and plain and any(map(long.issubset, arrays))

    def _matmul(self, operands: Sequence[Block]) -> list[Block]:
        params = self.op.eqn.params
        if self.totals and is_narrow(self.op.results[0].dtype):
            params = params | {"preferred_element_type": np.dtype(np.float32)}
        return self._on_arrays(operands, params)

    def _on_arrays(self, operands: Sequence[Block], params: dict[str, Any]) -> list[Block]:
        op, signature = self.op, self.signature
        arrays = [
            block.whole(self.shape(value.shape, labels))
            for block, value, labels in zip(operands, op.operands, signature.operands, strict=True)
        ]
        # A gather's slices have one element along each axis that can be cut.
        if op.primitive is not lax.gather_p:
            for key in params.keys() & _SIZE_PARAMETERS:
                params = params | {key: self.shape(params[key], signature.results[0])}
        results = op.eqn.primitive.bind(*arrays, **params)
        results = results if op.eqn.primitive.multiple_results else [results]
        return [
            block_of(x, self.style, axis_of(self.label, labels))
            for x, labels in zip(results, signature.results, strict=True)
        ]


def _by_place(block: Block, labels: Labels) -> Block:
    return block.renamed({label: axis for axis, label in enumerate(labels)})
