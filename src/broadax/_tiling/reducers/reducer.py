"""What all reducers are like.

If a loop or a mesh cuts a dim that a job reduces, each tile has only a *share* of the result. The
job's reducer keeps a *state*, and updates it with each share. On a mesh it then merges the states
of the devices. A state and a share are each a few arrays with the dims of the result.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.rounding import cast
from ..analysis.signatures import ACCUMULATIONS, keeps_its_order
from ..ir.jobs import Job, MeshAxes, Tensor, mesh_axes_of
from ..targets.target import MINOR
from ..tiles.blocks import Block, block_of
from ..tiles.spans import Spans
from ..tiles.tile import Tile

Arrays: TypeAlias = Sequence[jax.Array]
Collective: TypeAlias = Callable[[jax.Array, MeshAxes], jax.Array]

MAX_PLAIN_STEPS = 256
"""With more shares than this, a running sum also keeps what its roundings have lost."""


class Reducer:
    """For a `job` whose result comes in so many `shares`. It needs only `start` and `update`."""

    size = 1
    """How many times as large as the result its state is taken to be, in the cost model."""

    def __init__(self, job: Job, shares: int) -> None:
        self.job, self.op, self.shares = job, job.op, shares

    def start(self) -> Sequence[np.ndarray]:
        """For each array of the state, the number that it is filled with."""
        raise NotImplementedError

    def share(self, tile: Tile) -> list[Block]:
        """By default, the job's own operation on the tile."""
        return tile.operation(self.job).run()

    def update(self, state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        """The state after the share of the tile at `spans`."""
        raise NotImplementedError

    def finish(self, state: Arrays) -> Arrays:
        """The job's results."""
        return state[-1:]

    def collective(self) -> Collective | None:
        """What merges the devices' finished results, if one operation does."""
        return None

    def merge(self, state: Arrays, tile: Tile, mesh: "Collectives") -> Arrays:
        """The job's results over all devices, from this one's state."""
        (share,), collective = self.finish(state), self.collective()
        assert collective
        return [mesh.merged(self.job, cast(share, dtype=self.op.results[0].dtype), collective)]

    def may_merge(self, shard: int) -> bool:
        """Whether `merge` works where each device has so many elements of a reduced dim."""
        return self.collective() is not None

    def statistics(self) -> Collection[tuple[Collective, Tensor]]:
        """What `merge` sends by `Collectives.once`, which other reducers can then use too."""
        return ()

    def least_block(self) -> int:
        """The fewest elements of a reduced dim that a tile may have."""
        return 1

    def is_in_place(self) -> bool:
        """Whether a scatter has no share, and takes the state for its table.

        In place, a count in float32 would stop at 2**24. But a large table makes a costly share.
        """
        if self.op.primitive not in ACCUMULATIONS:
            return False
        is_large = MINOR * self.shares * self.op.results[0].size > self.op.operands[-1].size
        return keeps_its_order(self.op) or (self.shares > 1 and is_large)


class Collectives:
    """What one nest sends over a mesh. Each collective is one that whole arrays would need too."""

    def __init__(self, jobs: Sequence[Job], reducers: Iterable[Reducer]) -> None:
        self.statistics = {key for reducer in reducers for key in reducer.statistics()}
        self._read = {x for job in jobs for x in job.operands}
        self._late: dict[Tensor, Collective] = {}

    def merged(self, job: Job, share: jax.Array, collective: Collective) -> jax.Array:
        """A result that no job reads is left as it is, and is sent once, after the loops."""
        if job.results[0] in self._read:
            return collective(share, mesh_axes_of(job.reduced))
        self._late[job.results[0]] = collective
        return share

    def after_loops(self, sink: Job, array: jax.Array) -> jax.Array:
        collective = self._late.get(sink.results[0])
        return collective(array, mesh_axes_of(sink.reduced)) if collective else array

    def once(
        self, collective: Collective, scores: Tensor, own: jax.Array, job: Job, tile: Tile
    ) -> jax.Array:
        """A statistic of `scores` over all devices. `own` has the dims of the result of `job`."""
        dims, key = job.results[0].dims, (collective, scores, frozenset(job.reduced))
        if key not in tile.statistics:
            rows = own[tuple(slice(None) if dim in scores.dims else 0 for dim in dims)]
            extents = tile.extents(dim for dim in dims if dim in scores.dims)
            tile.statistics[key] = block_of(collective(rows, mesh_axes_of(job.reduced)), extents)
        return tile.statistics[key].array(tile.extents(dims))


def zeros(dtype: np.dtype, is_compensated: bool) -> list[np.ndarray]:
    """The start of a running sum. A compensated one first has what its roundings have lost."""
    return [np.zeros((), dtype)] * (1 + (is_compensated and jnp.issubdtype(dtype, jnp.inexact)))


def added(state: Arrays, term: jax.Array) -> Arrays:
    """Such a sum, with one more term. This is Kahan's summation."""
    total, term = state[-1], term.astype(state[-1].dtype)
    if len(state) == 1:
        return [total + term]
    term += state[0]
    new = total + term
    return jnp.where(jnp.isfinite(new), term - (new - total), np.zeros((), new.dtype)), new
