"""The table of axes: which axes of its operands each axis of an operation's result comes from."""

from collections.abc import Callable
from math import prod
from typing import Any

from jax import lax

from .._integers.arguments import Shape, Size
from .._integers.errors import stretches_to
from .._jaxpr.graph import Op
from .._jaxpr.primitives import primitive, primitives

Sources = list[list[tuple[int, int]]]
"""For each axis of a result, pairs of an operand's number and one of its axes."""

REDUCTIONS = primitives(
    "argmax argmin reduce reduce_and reduce_max reduce_min "
    "reduce_or reduce_prod reduce_sum reduce_xor"
)


def reduced_axes(op: Op) -> tuple[int, ...]:
    params = op.eqn.params
    return tuple(params["axes"] if "axes" in params else params["dimensions"])


def _placed(op: Op, out: Shape) -> Sources:
    positions = list(op.eqn.params["broadcast_dimensions"])
    return [[(0, positions.index(i))] if i in positions else [] for i in range(len(out))]


def _permuted(op: Op, out: Shape) -> Sources:
    return [[(0, axis)] for axis in op.eqn.params["permutation"]]


def _remaining(op: Op, out: Shape) -> Sources:
    gone = reduced_axes(op)
    return [[(0, axis)] for axis in range(len(op.operands[0].shape)) if axis not in gone]


def _stacked(op: Op, out: Shape) -> Sources:
    new, count = op.eqn.params["axis"], len(op.operands)
    return [[(k, i - (i > new)) for k in range(count) if i != new] for i in range(len(out))]


def _unstacked(op: Op, out: Shape) -> Sources:
    return [[(0, i + (i >= op.eqn.params["axis"]))] for i in range(len(out))]


def _reshaped(op: Op, out: Shape) -> Sources:
    """An axis survives if its size and the product of the sizes before it stay the same.

    So the last axis of `(4, 2, 1)` is the last of `(8, 1)`.
    """

    def alike(shape: Shape, size: Size, behind: Size) -> list[int]:
        return [i for i, n in enumerate(shape) if n == size and prod(shape[:i]) == behind]

    def source(axis: int) -> list[tuple[int, int]]:
        shapes = op.operands[0].shape, out
        old, new = (alike(shape, out[axis], prod(out[:axis])) for shape in shapes)
        return [(0, i) for i in old] if len(new) <= len(old) else []

    return list(map(source, range(len(out))))


def _contracted(op: Op, out: Shape) -> Sources:
    contracted, batch = op.eqn.params["dimension_numbers"]
    shared = [[(0, left), (1, right)] for left, right in zip(*batch, strict=True)]
    return shared + [
        [(side, axis)]
        for side in (0, 1)
        for axis in range(len(op.operands[side].shape))
        if axis not in (*contracted[side], *batch[side])
    ]


def _convolved(op: Op, out: Shape) -> Sources:
    images, kernel, result = op.eqn.params["dimension_numbers"]
    sources = {axis: (0, source) for axis, source in zip(result, images, strict=True)}
    sources[result[1]] = 1, kernel[0]
    return [[sources[axis]] for axis in range(len(out))]


def _gathered(op: Op, out: Shape) -> Sources:
    numbers, (table, indices) = op.eqn.params["dimension_numbers"], op.operands
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    slices = iter(axis for axis in range(len(table.shape)) if axis not in gone)
    lookups = iter(range(len(indices.shape) - 1))
    sources = [
        [(0, next(slices)) if axis in numbers.offset_dims else (1, next(lookups))]
        for axis in range(len(out))
    ]
    # `take_along_axis(x, labels[:, None], 1)` needs the added axis: it was not added to broadcast.
    picks_a_column = len(table.shape) == len(out) > 1 and numbers.operand_batching_dims
    return [*sources[:-1], []] if picks_a_column and not numbers.offset_dims else sources


def _of_the_first(op: Op, out: Shape) -> Sources:
    return [[(0, axis)] for axis in range(len(out))]


def _scattered(op: Op, out: Shape) -> Sources:
    numbers = op.eqn.params["dimension_numbers"]
    indexed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = iter(numbers.update_window_dims)
    return [[(0, i)] if i in indexed else [(0, i), (2, next(windows))] for i in range(len(out))]


def _in_place(op: Op, out: Shape) -> Sources:
    """An axis stays where it is in an operand of the same rank, or of the same sizes up to it."""
    return [
        [
            (k, axis)
            for k, x in enumerate(op.operands)
            if len(x.shape) == len(out) or (axis < len(x.shape) and x.shape[:axis] == out[:axis])
        ]
        for axis in range(len(out))
    ]


_TABLE: dict[Any, Callable[[Op, Shape], Sources]] = {
    lax.broadcast_in_dim_p: _placed,
    lax.transpose_p: _permuted,
    lax.reshape_p: _reshaped,
    primitive("stack"): _stacked,
    primitive("unstack"): _unstacked,
    lax.dot_general_p: _contracted,
    lax.conv_general_dilated_p: _convolved,
    lax.gather_p: _gathered,
    lax.concatenate_p: _in_place,
    **dict.fromkeys((*REDUCTIONS, lax.squeeze_p), _remaining),
    **dict.fromkeys(primitives("scatter scatter-add scatter-sub scatter-mul"), _scattered),
    **dict.fromkeys(primitives("scatter-min scatter-max"), _scattered),
    lax.dynamic_update_slice_p: _of_the_first,
}


def sources(op: Op, out: Shape) -> Sources:
    """For the result of `op` that has the shape `out`."""
    return _TABLE.get(op.primitive, _in_place)(op, out)


def is_elementwise(op: Op) -> bool:
    """Judged by the shapes alone, so that other libraries' primitives and JAX's next ones count."""
    if op.primitive in _TABLE or op.bodies or not op.results:
        return False
    out, shapes = op.results[0].shape, [x.shape for x in op.operands if x.shape]
    return (
        all(result.shape == out for result in op.results)
        and all(len(shape) == len(out) and all(map(stretches_to, shape, out)) for shape in shapes)
        and all(any(shape[i] == size for shape in shapes) for i, size in enumerate(out))
    )
