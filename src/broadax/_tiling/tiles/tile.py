"""`Tile`: the blocks that one step of a loop has at hand."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.rounding import cast
from ..._arrays.sharding import vary_like
from ..._jaxpr.equations import in_place_of
from ..ir.jobs import Dim, Job, Tensor
from ..ir.loops import Nest
from .blocks import Block, Extents, Style, as_array, block_of, laid_out, styled
from .operations import Operation
from .spans import Spans, extents_of, sliced


@dataclass
class Tile:
    """Outside all loops it has no `spans`. What it lacks is in its `parent`, or in memory."""

    nest: Nest
    style: Style
    read: Callable[[Tensor], Any]
    """Gives a stored array."""
    looped: Collection[Dim]
    """The dims that some loop of the nest cuts."""
    zero: Any
    """What is added to round a product. See `hidden_zero`."""
    spans: Spans = field(default_factory=dict)
    parent: Tile | None = None
    blocks: dict[tuple[Tensor, bool], Block] = field(default_factory=dict)
    """Of each tensor as it was made, and styled. A tile never adds to its parent's."""
    statistics: dict[Hashable, Block] = field(default_factory=dict)
    """What several reducers need of this tile, such as its largest scores."""
    weighed: Collection[Hashable] = ()
    """The scores whose maximum and sum of exponentials come from one reduction, with its dims."""

    makers: Mapping[Tensor, Job] = field(default_factory=dict)
    """The jobs that a gather may run on what it has picked, and not on the whole tile."""
    live: Mapping[Dim, tuple[Any, ...]] = field(default_factory=dict)
    """For a loop that skips tiles: their numbers with the live ones first, how many those are, and
    how many on average."""
    varying: Sequence[Any] = ()
    """In a `shard_map`, each device may skip other tiles. All then varies as these types do."""

    def child(self, spans: Spans | None = None) -> Self:
        inner = {**self.spans, **(spans or {})}
        return replace(self, spans=inner, parent=self, blocks={}, statistics={}, makers={})

    def extents(self, dims: Iterable[Dim]) -> Extents:
        return extents_of(dims, self.spans)

    def block(self, x: Tensor, is_styled: bool) -> Block:
        if (x, is_styled) not in self.blocks:
            self.blocks[x, is_styled] = self.fetched(x, is_styled)
        return self.blocks[x, is_styled]

    def fetched(self, x: Tensor, is_styled: bool) -> Block:
        owner = self.parent if (x, False) not in self.blocks else None
        while owner and (x, False) not in owner.blocks:
            owner = owner.parent
        inner = {k: v for k, v in self.spans.items() if not owner or k not in owner.spans}
        if is_styled and owner and (x, True) in owner.blocks and inner.keys().isdisjoint(x.dims):
            return owner.blocks[x, True]
        if is_styled:
            plain = self.block(x, False)
            block = styled(plain, self.extents(x.dims), self.style, self.looped)
            is_turned = block.dims != plain.dims and self.style.target.needs_layouts
            return laid_out(block) if is_turned and not x.computed else block
        whole = owner.block(x, False) if owner else block_of(self.stored(x), extents_of(x.dims, {}))
        return whole.map(lambda part: sliced(part, whole.dims, inner))

    def stored(self, x: Tensor) -> jax.Array:
        if x.value.is_literal:
            return jnp.asarray(np.array(x.value.var.val, x.value.dtype))
        return self.read(x)

    def array(self, x: Tensor) -> jax.Array:
        return as_array(self.block(x, False), self.extents(x.dims), self.style)

    def keep(self, tensors: Sequence[Tensor], blocks: Iterable[Block]) -> None:
        for x, block in zip(tensors, blocks, strict=True):
            self.blocks[x, False] = block
            self.blocks.pop((x, True), None)

    def keep_arrays(self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array]) -> None:
        for x, array in zip(tensors, arrays, strict=True):
            self.keep([x], [block_of(cast(array, dtype=x.value.dtype), self.extents(x.dims))])

    def operation(self, job: Job) -> Operation:
        zero = self.zero if job.results[0].value in self.nest.rounded else None
        read = self._varied if self.varying else self.block
        return Operation(job, read, self.spans, self.style, zero, self._maker)

    def _varied(self, x: Tensor, is_styled: bool) -> Block:
        return self.block(x, is_styled).map(lambda part: vary_like(part, *self.varying))

    def _maker(self, x: Tensor) -> Operation | None:
        return self.operation(self.makers[x]) if x in self.makers else None

    def made(self, job: Job) -> list[Block]:
        with on_the_line_of(job):
            return self.operation(job).run()


@contextmanager
def on_the_line_of(job: Job) -> Iterator[None]:
    """A tile keeps the mesh that it is traced under, which for a shard is not the program's."""
    mesh = jax.sharding.get_abstract_mesh()
    with in_place_of(job.op.eqn), jax.sharding.use_abstract_mesh(mesh):
        yield
