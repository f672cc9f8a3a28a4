"""`Target`: all that the compiler knows of a platform."""

from collections.abc import Callable, Collection, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

MAX_PASSES = 8
"""A value that more passes need, as in an iteration, is faster stored than computed in each."""
MINOR = 16
"""A value that is this many times under a bound is simply stored."""
MATMUL_ROWS = 128
"""With fewer rows in a tile, a matmul spends its time on reading its other operand."""


class Bounds(NamedTuple):
    """From which size on an array is tiled, and how large its tiles are. Sizes are in bytes."""

    least: int
    """A broadcast that is no larger is not tiled."""
    least_product: int
    """In place of `least`, for the result of a deep matmul."""
    repeated: tuple[int, int]
    """A backward pass computes an array of few rows again if it is over the first, and the result
    of a deep matmul if it is over the second."""
    tile: int
    """The most that a tile's intermediates should take."""
    product_tile: int
    """In place of `tile`, for the result of a deep matmul."""
    room: int
    """The most that they may take, if that keeps `MATMUL_ROWS` whole rows in a tile."""
    kept: int
    """The largest value that is stored where that is faster."""
    layer: int
    """In place of `least`, for the result of a layer."""
    bulk: int
    """A bulk operation is cut only if it has a larger array."""
    taller: tuple[tuple[int, int], ...] = ()
    """More rows to try in the tile of a matmul, each with the bytes that they may take."""
    together: float = inf
    """The most that the arrays under these bounds may take at one time. See `crowding.py`."""
    lowest: int = 0
    """To meet `together`, the bounds are lowered no further than this."""
    tiles_shrink: bool = True
    """Whether the tiles are lowered with them."""
    steps: int = 1
    """How many copies of a residual the `scan`s around it would stack."""
    residuals: int = 0
    """As in `Options`."""

    @property
    def are_defaults(self) -> bool:
        """If not, the user has asked for memory, and all that is over them is tiled."""
        return self.together < inf

    def lowered_to(self, most: int) -> "Bounds":
        """With no array of over `most` bytes left alone, but for layers."""
        new = self._replace(
            least=min(self.least, most),
            least_product=min(self.least_product, most),
            repeated=(min(self.repeated[0], most), min(self.repeated[1], most)),
            kept=min(self.kept, most),
        )
        shrunk = new._replace(tile=most, product_tile=most, room=4 * most, taller=())
        return shrunk if self.tiles_shrink and most < self.tile else new


def bounds_at(n: int) -> Bounds:
    """All over `n` bytes is tiled, and a tile may be as large."""
    return Bounds(n, n, (n, n), n, n, room=4 * n, kept=n, layer=n, bulk=n)


class Prices(NamedTuple):
    """For each kind of work that `schedule/costs.py` counts. A kind that is not named is free."""

    running: Mapping[str, float]
    """In nanoseconds."""
    tie_break: Mapping[str, float]
    """In any unit. It decides between tiles whose times are too close to tell apart."""
    resolution: float = 1
    """How many times as long as the fastest such tiles may take."""
    compiling: Mapping[str, float] = {}
    """In nanoseconds."""
    margins: tuple[float, float, float] = 1, 1, 1
    """How many times faster than stock JAX the loops must be, for the prices are rough: where it
    would stay in a cache, where it needs fresh memory, and where it needs much of that."""
    machines: Sequence[Mapping[str, float]] = ()
    """The prices that `running` is the mean of. The loops must have their margin by each."""


class Target(NamedTuple):
    """Each field names one way in which platforms differ. The defaults ask for nothing special."""

    bounds: Bounds
    prices: Prices
    barrier: Callable[[Any], Any]
    """Makes the compiler store a tree of arrays, and not fuse it into its readers."""

    # What the compiler does with a program as it is.
    has_kernel_library: bool = False
    """Whether it hands reductions and matmuls to a library, which fuses more than XLA does."""
    sorts_whole_rows: bool = False
    """Whether it would, for a `sort` of which only one end is read, and for `approx_min_k`."""
    scatters_in_order: bool = False
    """Whether a scatter adds its updates in the same order on each run."""

    least_one_hot: float = inf
    """From so many classes on, it looks a row up faster than it multiplies by a one-hot one."""

    # Which loops suit it.
    has_sweeps: bool = False
    """Whether a region may run in sweeps, as well as in tiles."""
    has_lanes: bool = False
    """Whether a sweep adds to lanes of running totals. If not, it is one fused reduction."""
    has_cheap_branches: bool = False
    """If not, the device waits for the host at a branch, and in a loop of unknown length."""
    adds_in_place: bool = True
    """Whether a matmul can add its result to a total without storing it first."""
    slow_blocks: Collection[int] = ()
    """A loop should not take so many elements of its dim at a time."""
    charges_for_totals: bool = True
    """Whether tiles come last if their float32 totals take more memory than they save."""

    # How a tile is computed.
    spares_traffic: bool = False
    """Whether a tile is read as few times as can be, at the cost of more arithmetic."""
    most_unrolled: int = 1
    """A `scan` in a tile takes up to so many steps at a time, so that it needs no more launches."""
    needs_layouts: bool = False
    """Whether we say how a tile is laid out, and what of it is stored. Else the compiler does."""
    max_split: int = 1
    """A last axis of up to this size is held as separate arrays."""
    min_run: int = 1
    """If the last axis is shorter than this, the longest takes its place."""
    reduce_floats: Callable[..., Any] | None = None
    """Reduces a tile faster than `lax` would. See `Style.reduce`."""
    once_ready: Callable[..., Any] | None = None
    """Keeps the compiler from filling a loop's results long before the loop runs."""

    def within(self, max_bytes: int | None) -> "Target":
        """With the user's bound, if there is one, in place of its own."""
        return self if max_bytes is None else self._replace(bounds=bounds_at(max_bytes))
