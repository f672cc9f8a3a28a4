"""Running one job on the blocks of a tile."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.exponents import joined
from ..._arrays.operands import accumulator, is_narrow
from ..._arrays.reductions import group_for, top_k_by_groups
from ..._arrays.rounding import cast
from ..._arrays.sharding import vary_like
from ..._cpu.tiles import VECTOR
from ..._jaxpr.primitives import piece_p, primitive, primitives
from ..._views.patches import Strides, strides_of
from ..._views.primitives import add_p, read_p
from ..analysis import signatures
from ..analysis.bulk import independence_of
from ..analysis.signatures import ELEMENTWISE, JOINS, REDUCERS, neutral, reducer_name
from ..ir.jobs import Axes, Dim, Job, Tensor, flat, has_exponents, is_thin, total_type
from .blocks import (
    Block,
    Style,
    as_array,
    block_of,
    elementwise,
    first_extreme,
    product_of,
    reduced,
)
from .pieces import Piece, unrolling
from .spans import Spans, counted, extents_of, in_array, in_tile, index_type, is_cut
from .strided import in_reading_order, patch_for

Read = Callable[[Tensor, bool], Block]
"""From a tensor, and whether it is wanted styled, to its block."""
Maker = Callable[[Tensor], "Operation | None"]
"""From a tensor to the operation that makes it, if that may run on a part of it too."""

_SCATTER = {
    kind: getattr(lax, kind.name.replace("-", "_"))
    for kind in signatures.INDEXINGS - {lax.gather_p}
}
"""These trace the function that joins two elements anew, for a tile's dtype and mesh."""
_ARITHMETIC = primitives("add convert_element_type mul neg sub")
"""These give a picked element the bits that it has in the tile. A division by a number may not."""
_VARY = primitive("pvary")
_SIZE_PARAMETERS = "limit_indices", "slice_sizes"


class Operation:
    """A job on the tile at `spans`. `zero`, if given, is added to each product to round it."""

    def __init__(
        self, job: Job, read: Read, spans: Spans, style: Style, zero: Any, maker: "Maker"
    ) -> None:
        self.job, self.op, self.read, self.spans, self.style = job, job.op, read, spans, style
        self.zero, self.maker = zero, maker
        self.extents = extents_of(job.dims, spans)
        self.is_share = is_cut(job.reduced, spans)
        """Whether this tile has only a share of the result, which then stays in float32."""

    def run(self) -> list[Block]:
        """The job's results. If this tile has only a share of them, what its reducer takes."""
        kind = self.op.primitive
        if self.job.moves:
            return [self.read(self.job.operands[0], False)]
        if kind is lax.iota_p:
            return [self.places(self.job.dims).map(partial(cast, dtype=self.op.results[0].dtype))]
        if kind in ELEMENTWISE:
            blocks = [self.read(x, True) for x in self.job.operands]
            return [elementwise(self.apply, blocks, self.extents, self.style)]
        if kind is lax.dot_general_p:
            return [self._matmul()]
        if kind in (lax.argmax_p, lax.argmin_p):
            return self._first_extreme()
        if kind is lax.reduce_prod_p and has_exponents(self.job):
            return self._product()
        if REDUCERS.get(kind) in JOINS:
            return [self._reduce()]
        if kind is lax.gather_p and self._chain():
            return self._picked_first()
        if self.style.target.spares_traffic and signatures.is_one_per_row(self.op):
            return [self._selected()]
        if kind is read_p:
            return [self._read_strided()]
        if kind is lax.conv_general_dilated_p:
            return [self._convolution()]
        if kind is add_p or (kind in signatures.SCATTERS and self.is_share):
            name, dtype = reducer_name(self.op), self.op.results[0].dtype
            start = neutral(name, total_type(self.job) if name in ("sum", "prod") else dtype)
            dims = extents_of(self.job.results[0].dims, self.spans)
            total = self.scattered(jnp.full(tuple(dims.values()), start))
            dtype = total.dtype if self.is_share else self.op.results[0].dtype
            return [block_of(cast(total, dtype=dtype), dims)]
        return self._on_arrays()

    def operand(self, place: int, styled: bool) -> Block:
        """An operand of a reduction, with a neutral value where it is stale or padding."""
        x = self.job.operands[place]
        name = reducer_name(self.op).removeprefix("arg")
        return self.only_fresh(self.read(x, styled), neutral(name, x.value.dtype))

    def only_fresh(self, block: Block, nothing: np.ndarray, more: Sequence[Dim] = ()) -> Block:
        """`block`, with `nothing` where it does not count along the reduced dims or `more`."""
        for dim in dict.fromkeys((*more, *self.job.reduced)):
            if (counts := counted(dim, self.spans)) is not None:
                blocks = block, block_of(counts, {dim: len(counts)})
                masked = elementwise(
                    lambda x, fresh: jnp.where(fresh, x, nothing), blocks, self.extents, self.style
                )
                block = replace(masked, styled=block.styled)
        return block

    def apply(self, *parts: jax.Array) -> jax.Array:
        """An elementwise job, on arrays of one shape."""
        eqn = self.op.eqn
        if eqn.primitive in signatures.PLACEMENTS or (
            self.style.on_mesh and eqn.primitive is _VARY
        ):
            return parts[0]
        if eqn.primitive is _VARY:
            return vary_like(parts[0], self.op.results[0].var.aval)
        return self._rounded(eqn.primitive.bind(*parts, **self._params()))

    def _params(self) -> dict[str, Any]:
        """The parameters of its equation, without the sharding of the whole result."""
        params = self.op.eqn.params
        return params | dict.fromkeys(params.keys() & {"sharding", "out_sharding"})

    def places(self, factors: Sequence[Dim]) -> Block:
        """Where each element lies on the whole axis that has these `factors`."""
        extents = extents_of(factors, self.spans)
        index = lax.iota(index_type(prod(x.full_size for x in factors)), prod(extents.values()))
        return block_of(in_array(index, factors, self.spans), extents)

    def _widened(self, x: jax.Array) -> jax.Array:
        return cast(x, dtype=accumulator(self.op.operands[0].dtype, self.op.results[0].dtype))

    def _reduce(self) -> Block:
        name, dtype = reducer_name(self.op), self.op.results[0].dtype
        result = reduced(name, self.terms(), self.job.reduced, self.extents, self.style)
        return result if self.is_share else result.map(lambda x: cast(x, dtype=dtype))

    def _product(self) -> list[Block]:
        parts = product_of(self.terms(), self.job.reduced, self.extents, self.style)
        if self.is_share:
            return parts
        whole = replace(parts[0], parts={(): joined(*(x.parts[()] for x in parts))})
        return [whole.map(lambda x: cast(x, dtype=self.op.results[0].dtype))]

    def _first_extreme(self) -> list[Block]:
        name, dtype, over = REDUCERS[self.op.primitive], self.op.results[0].dtype, self.job.reduced
        block = self.operand(0, True)
        places = first_extreme(name, block, over, self.extents, self.style)
        wide = index_type(prod(dim.full_size for dim in over))
        places = places.map(lambda x: in_array(cast(x, dtype=wide), over, self.spans))
        if not self.is_share:
            return [places.map(lambda x: cast(x, dtype=dtype))]
        return [reduced(name.removeprefix("arg"), block, over, self.extents, self.style), places]

    def _is_thin(self) -> bool:
        """Whether a matmul is best run as a product and a sum, as over three coordinates is."""
        if self.style.sweep or self.style.max_split == 1:
            return bool(self.style.sweep)
        splits = (self.read(x, True).split for x in self.job.operands)
        long = {dim for dim, n in self.extents.items() if n != 1}
        return is_thin(self.job, long.difference(*splits))

    def terms(self) -> Block:
        """What a reduction or a thin matmul joins."""
        if reducer_name(self.op).removeprefix("arg") in ("max", "min", "and", "or"):
            # In a sweep a stale element has the same bits as before, and so changes no extreme.
            is_exact = self.style.sweep and not any(dim.padding for dim in self.job.reduced)
            return self.read(self.job.operands[0], True) if is_exact else self.operand(0, True)
        factors = [self.operand(i, True).map(self._widened) for i in range(len(self.job.operands))]
        if len(factors) == 1:
            return factors[0]
        return elementwise(lambda a, b: self._rounded(a * b), factors, self.extents, self.style)

    def _rounded(self, product: jax.Array) -> jax.Array:
        return product if self.zero is None else product + cast(self.zero, dtype=product.dtype)

    def _matmul(self) -> Block:
        """Each operand goes in as it lies in memory: the dims say what is summed."""
        if self._is_thin():
            return self._reduce()
        blocks = [self.operand(i, False) for i in range(2)]
        for i, x in enumerate(self.job.operands if self.style.target.spares_traffic else ()):
            if x.computed:  # all matmuls of a tile then read the same masked array
                blocks[i] = self.only_fresh(
                    self.read(x, False), np.zeros((), x.value.dtype), x.dims
                )
        sides = left, right = [
            [dim for dim in dict.fromkeys((*block.dims, *flat(seen))) if self.extents[dim] != 1]
            for block, seen in zip(blocks, self.job.seen, strict=True)
        ]
        batch = [dim for dim in self.job.results[0].dims if dim in left and dim in right]
        summed = [dim for dim in left if dim in self.job.reduced]
        numbers = tuple(tuple(tuple(map(x.index, d)) for x in sides) for d in (summed, batch))
        params = self._params() | {"dimension_numbers": numbers}
        if self.is_share and is_narrow(self.op.results[0].dtype):
            params["preferred_element_type"] = np.dtype(np.float32)
        arrays = (
            as_array(block, extents_of(dims, self.spans), self.style)
            for block, dims in zip(blocks, (left, right), strict=True)
        )
        free = (dim for dim in (*left, *right) if dim not in batch and dim not in summed)
        product = lax.dot_general_p.bind(*arrays, **params)
        return block_of(product, extents_of((*batch, *free), self.spans))

    def _convolution(self) -> Block:
        """A share in bfloat16 is rounded, since a GPU has no such kernel that gives float32."""
        arrays = map(self._array, (self.operand(i, False) for i in range(2)), self.job.seen)
        params = self._params()
        if self.is_share and self.op.results[0].dtype == np.float16:  # which could overflow
            params["preferred_element_type"] = np.dtype(np.float32)
        result = lax.conv_general_dilated_p.bind(*arrays, **params)
        return block_of(result, extents_of(self.job.results[0].dims, self.spans))

    def _piece(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        found, result = independence_of(self.op.eqn.params["jaxpr"]), self.job.results[0]
        shape = self._shape(result.axes)
        sizes = {found.label(found.top.outputs[0], axis): n for axis, n in enumerate(shape)}
        sizes.pop(None, None)
        unroll = unrolling(self.job, self.extents, self.style.target)
        return Piece(found, sizes, self.style.on_mesh, unroll).run(found.top, *arrays)

    def _shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(prod(extents_of(axis, self.spans).values()) for axis in axes)

    def _array(self, block: Block, axes: Axes) -> jax.Array:
        """With the shape that the program has, but for the dims that are cut."""
        extents = extents_of(flat(axes), self.spans)
        return as_array(block, extents, self.style).reshape(self._shape(axes))

    def _strides(self) -> Strides:
        return strides_of(self.op.eqn.params["layout"], self.op.eqn.params["base"])

    def _read_strided(self) -> Block:
        (base,), (axes,), result = self.job.operands, self.job.seen, self.job.results[0]
        strides, tile = self._strides(), extents_of(result.dims, self.spans)
        is_styled = False
        if self.style.target.needs_layouts:
            own = in_reading_order(strides, result.axes, tile)
            is_styled = [*own.values()][-1] >= VECTOR
            tile = own if is_styled else {dim: tile[dim] for dim in self.style.order(tile, tile)}
        patch = patch_for(strides, axes, result.axes, tile, self.spans, self.style.target)
        block = block_of(patch.read(self._array(self.read(base, False), axes)), tile)
        return replace(block, styled=is_styled)

    def _added_back(self, total: jax.Array) -> jax.Array:
        block, (axes,) = self.operand(0, True), self.job.seen
        others = (dim for dim in flat(axes) if dim not in block.dims)
        tile = extents_of((*others, *block.dims), self.spans)
        strides, base = self._strides(), self.job.results[0].axes
        patch = patch_for(strides, base, axes, tile, self.spans, self.style.target)
        return patch.added(total, cast(block.array(tile), dtype=total.dtype))

    def scattered(self, total: jax.Array) -> jax.Array:
        """`total`, which has the dims of the result, with the fresh updates of this tile."""
        if self.op.primitive is add_p:
            return self._added_back(total)
        (_, indices, _), (table, *axes) = self.job.operands, self.job.seen
        blocks = self.read(indices, False), self.operand(2, False)
        places, updates = map(self._array, blocks, axes)
        arrays = total.reshape(self._shape(table)), places, cast(updates, dtype=total.dtype)
        return self._scatter(*arrays, self.op.eqn.params["mode"]).reshape(total.shape)

    def _scatter(self, table: Any, indices: Any, updates: Any, mode: Any) -> jax.Array:
        numbers = self.op.eqn.params["dimension_numbers"]
        return _SCATTER[self.op.primitive](table, indices, updates, numbers, mode=mode)

    def _on_arrays(self) -> list[Block]:
        job, kind, params = self.job, self.op.eqn.primitive, self._params()
        arrays = list(map(self._array, (self.read(x, False) for x in job.operands), job.seen))
        if kind in signatures.RESHAPES:
            results = [lax.transpose(arrays[0], signatures.order_of(self.op))]
        elif kind is piece_p:
            results = self._piece(arrays)
        elif kind is lax.top_k_p:
            results = self._top_k(arrays[0], params)
        elif kind in signatures.INDEXINGS:
            results = self._indexed(arrays, params)
        else:
            for key in params.keys() & _SIZE_PARAMETERS:
                sizes = zip(params[key], job.results[0].axes, strict=True)
                params[key] = tuple(self._resized(*size) for size in sizes)
            results = kind.bind(*arrays, **params)
            results = results if kind.multiple_results else [results]
        if kind is lax.top_k_p and self.is_share:
            results[1] = in_array(results[1], job.seen[0][params["axis"]], self.spans)
        made = job.results * (len(results) // len(job.results))
        pairs = zip(results, made, strict=True)
        return [block_of(x, extents_of(tensor.dims, self.spans)) for x, tensor in pairs]

    def _top_k(self, x: jax.Array, params: dict[str, Any]) -> list[jax.Array]:
        def top_k(rows: jax.Array) -> Any:
            """XLA:GPU fails to compile its own kernel if that writes into a loop's output."""
            return self.style.target.barrier(lax.top_k_p.bind(rows, **params | {"axis": 1}))

        # XLA:CPU sorts whole rows, unless it is given a matrix and both results are read.
        *shape, size = (x := jnp.moveaxis(x, params["axis"], -1)).shape
        rows, k = x.reshape(-1, size), params["k"]
        group = group_for(size, k, x.dtype) if self.style.target.spares_traffic else None
        best = top_k_by_groups(rows, k, group, top_k) if group else top_k(rows)
        return [jnp.moveaxis(each.reshape(*shape, k), -1, params["axis"]) for each in best]

    def _chain(self) -> list["Operation"]:
        """The arithmetic that leads to a gather's table from one array of its size, last first."""
        x, chain = self.job.operands[0], list[Operation]()
        while x.computed and x.dims and x.value.made_by in _ARITHMETIC and (maker := self.maker(x)):
            if len(whole := [y for y in maker.job.operands if set(y.dims) == set(x.dims)]) != 1:
                break
            x, chain = whole[0], [*chain, maker]
        return chain

    def _picked_first(self) -> list[Block]:
        """A gather that comes before that arithmetic, so that XLA has no reason to store more."""
        (table, indices), (axes, index_axes) = self.job.operands, self.job.seen
        places, dims = self._array(self.read(indices, False), index_axes), self.job.results[0].dims
        extents, picked = extents_of(dims, self.spans), dict[Tensor, jax.Array]()

        def gathered(x: jax.Array, **more: Any) -> list[jax.Array]:
            return self._indexed([x, places], self._params() | {"fill_value": 0} | more)

        for each in reversed(self._chain()):
            for x in (x for x in each.job.operands if x not in picked):
                if x.dims:
                    picked[x], *inside = gathered(self._array(self.read(x, False), axes))
                else:
                    picked[x] = self._array(self.read(x, False), self.job.results[0].axes)
            picked[each.job.results[0]] = each.apply(*map(picked.__getitem__, each.job.operands))
        result, fill = picked[table], self.op.eqn.params["fill_value"]
        if not inside and self.op.eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            everywhere = jnp.full_like(result, True, bool, self._shape(axes))
            (is_valid,) = gathered(everywhere, fill_value=False)
            result = jnp.where(is_valid, result, np.array(fill, result.dtype))
        return [block_of(x, extents) for x in (result, *inside)]

    def _selected(self) -> Block:
        """A scatter for which `is_one_per_row` holds."""
        (axis,) = signatures.indexing_of(self.op).indexed
        size, places = self.op.operands[0].shape[axis], self.places(self.job.seen[0][axis])
        drops = self.op.eqn.params["mode"] != lax.GatherScatterMode.CLIP

        def selected(table: Any, index: Any, update: Any, place: Any) -> jax.Array:
            is_own = cast(_clamped(index, -drops, size - 1 + drops), dtype=place.dtype) == place
            own = jnp.where(is_own, update, jnp.zeros_like(update))
            return JOINS[reducer_name(self.op)](table, own)

        blocks = [*(self.read(x, True) for x in self.job.operands), places]
        return elementwise(selected, blocks, self.extents, self.style)

    def _resized(self, size: int, axis: Sequence[Dim]) -> int:
        return self._shape((tuple(axis),))[0] if is_cut(axis, self.spans) else size

    def _indexed(self, arrays: list[jax.Array], params: dict[str, Any]) -> list[jax.Array]:
        """A gather or a scatter. A gather's share has what it picks, and which of that is valid."""
        (table, indices, *updates), axes = arrays, self.job.seen[0]
        indexing, kind = signatures.indexing_of(self.op), self.op.eqn.primitive
        if not updates:
            sizes = enumerate(params["slice_sizes"])
            params["slice_sizes"] = tuple(min(n, table.shape[axis]) for axis, n in sizes)
        if not is_cut(flat(axes[axis] for axis in indexing.indexed), self.spans):
            if updates:
                return [self._scatter(table, indices, updates[0], params["mode"])]
            return [kind.bind(*arrays, **params)]
        # Where the indices were promised to be in bounds, XLA clamps a gather and drops a scatter.
        mode, modes = params["mode"], lax.GatherScatterMode
        drops = mode != modes.CLIP if updates else mode == modes.FILL_OR_DROP
        places, inside = [], jnp.bool_(True)
        for i, axis in enumerate(indexing.indexed):
            size = self.op.operands[0].shape[axis]
            place = _clamped(indices[..., i], -drops, size - 1 + drops)
            inside &= (place >= 0) & (place < size)
            place, held = in_tile(place, axes[axis], self.spans, only_fresh=not updates)
            places.append(place)
            inside &= held
        indices = jnp.where(inside[..., None], jnp.stack(places, -1), max(table.shape))
        if updates:
            return [self._scatter(table, indices, updates[0], "drop")]
        params |= {"unique_indices": False, "indices_are_sorted": False}
        result = kind.bind(table, indices, **params | {"mode": lax.GatherScatterMode.CLIP})
        return [result, lax.broadcast_in_dim(inside, result.shape, indexing.places)]


def _clamped(indices: jax.Array, low: int, high: int) -> jax.Array:
    """In a signed type that holds `high`, whatever their own."""
    own = jnp.iinfo(indices.dtype)
    inside = jnp.clip(indices, max(low, own.min), min(high, own.max))
    return cast(inside, dtype=index_type(high + 1))
