"""Random chains of view moves, each with NumPy's version of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st


@dataclass
class Move:
    name: str
    ours: Callable = field(repr=False)
    numpy: Callable = field(repr=False)


def _index(draw, shape):
    key = []
    for size in shape:
        key += [None] * (draw(st.integers(0, 7)) == 7)
        pick = size and draw(st.integers(0, 5)) == 5
        bound = st.none() | st.integers(-size - 1, size + 1)
        step = st.sampled_from([1, -1, 2, -2, 3])
        key.append(
            draw(st.integers(-size, size - 1) if pick else st.builds(slice, bound, st.none(), step))
        )
    key = (*key[: draw(st.integers(0, len(key)))], ...)
    return Move(f"{key}", lambda v: v[key], lambda a: a[key])


def _broadcast(draw, shape):
    size = st.sampled_from([2, 3, 1, 2, 3, 0])
    target = (*draw(st.lists(size, max_size=1)), *(draw(size) if n == 1 else n for n in shape))
    return Move(
        f"to {target}", lambda v: v.broadcast_to(target), lambda a: np.broadcast_to(a, target)
    )


def _transpose(draw, shape):
    axes = draw(st.none() | st.permutations(range(len(shape))))
    return Move(f"transpose {axes}", lambda v: v.transpose(axes), lambda a: a.transpose(axes))


def _flip(draw, shape):
    axis = draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    return Move(f"flip {axis}", lambda v: v.flip(axis), lambda a: np.flip(a, axis))


def _reshape(draw, shape):
    size = int(np.prod(shape))
    first = draw(st.sampled_from([n for n in range(1, 13) if size % n == 0]))
    target = draw(st.permutations([first, -1, 1]))
    return Move(f"reshape {target}", lambda v: v.reshape(target), lambda a: a.reshape(target))


def _window(draw, shape):
    axis = draw(st.integers(0, len(shape) - 1))
    width, step = (
        draw(st.integers(min(2, shape[axis]), min(4, shape[axis]))),
        draw(st.integers(1, 3)),
    )
    hop = (*[slice(None)] * axis, slice(None, None, step))
    return Move(
        f"window {width} on {axis} by {step}",
        lambda v: v.sliding_window(width, axis, step=step),
        lambda a: np.lib.stride_tricks.sliding_window_view(a, width, axis)[hop],
    )


@st.composite
def chains(draw):
    """A starting shape, and moves that are valid one after the other."""
    shape = tuple(draw(st.lists(st.sampled_from([6, 4, 7, 1, 9, 5, 0]), min_size=1, max_size=3)))
    shadow, moves = np.zeros(shape), []
    for _ in range(draw(st.integers(1, 5))):
        kinds = [_window, _index, _transpose, _flip, _reshape, _broadcast]
        make = draw(st.sampled_from(kinds)) if shadow.ndim else _broadcast
        moves.append(make(draw, shadow.shape))
        shadow = moves[-1].numpy(shadow)
    return shape, moves
