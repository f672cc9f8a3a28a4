import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import broadax as bx
from tests.moves import chains


def positions(layout):
    return layout.position(np.arange(np.prod(layout.shape, dtype=int))).reshape(layout.shape)


@settings(max_examples=500)
@given(chains())
def test_moves_are_numpys(chain):
    shape, moves = chain
    layout = bx.Layout.contiguous(shape)
    shadow = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for move in moves:
        moved = move.numpy(shadow)
        if moved.size and not np.shares_memory(moved, shadow):  # a reshape that has to copy
            with pytest.raises(ValueError, match="needs a copy"):
                move.ours(layout)
            return
        layout, shadow = move.ours(layout), moved
        np.testing.assert_array_equal(positions(layout), shadow, strict=True)


def test_layouts_are_canonical_immutable_and_hashable():
    layout = bx.Layout([1, 3], np.array([7, -1]), 2)
    assert layout.strides == (0, -1)
    assert {layout} == {bx.Layout((1, 3), (0, -1), 2), pickle.loads(pickle.dumps(layout))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        layout.offset = 0


def test_broadcasting_keeps_negative_strides_and_the_offset():
    assert bx.Layout(3, -2, 9).broadcast_to((3, 5), axes=0) == bx.Layout((3, 5), (-2, 0), 9)


@given(st.integers(-6, 5))
def test_every_kind_of_index_has_the_same_position(flat):
    layout = bx.Layout((2, 3), (-100, 70), 100)
    expected = [100, 170, 240, 0, 70, 140][flat]
    for index in (flat, divmod(flat, 3)):
        assert layout.position(index) == expected
        assert layout.position(jax.tree.map(np.int8, index)) == expected
        assert layout.position(jax.tree.map(jnp.int8, index)) == expected
        assert jax.jit(layout.position)(index) == expected


def test_positions_never_overflow():
    assert bx.Layout(4, 2**62).position(3) == 3 * 2**62
    with pytest.raises(ValueError, match="do not fit"):
        bx.Layout(4, 2**40).position(jnp.array(3))
    huge = bx.Layout((3, 2**40, 4), (4, 0, 1))
    np.testing.assert_array_equal(huge.position(jnp.array([7, -1])), [3, 11])


@pytest.mark.parametrize(
    ("move", "error", "message"),
    [
        (lambda a: a[2], IndexError, "index 2 is out of range for axis 0"),
        (lambda a: a[0, 0, 0], IndexError, "too many indices"),
        (lambda a: a[..., ...], IndexError, "too many indices"),
        (lambda a: a[[0, 1]], TypeError, "materialize"),
        (lambda a: a[True], TypeError, "True"),
        (lambda a: a[::0], ValueError, "step cannot be zero"),
        (lambda a: a.position(6), IndexError, "index 6"),
        (lambda a: a.position((0, np.array([1, 3]))), IndexError, "index 3"),
        (lambda a: a.position((0,)), IndexError, "needs 2 indices"),
        (lambda a: a.position(np.ones(1)), TypeError, "float64"),
        (lambda a: a.transpose((0,)), ValueError, "each axis"),
        (lambda a: a.flip((0, 0)), ValueError, "twice"),
        (lambda a: a.reshape(5), ValueError, "cannot reshape"),
        (lambda a: a.reshape((-1, -1)), ValueError, "cannot reshape"),
        (lambda a: a.reshape((-2, -3)), ValueError, "negative size"),
        (lambda a: a.sliding_window(2), ValueError, "one size for each"),
        (lambda a: a.sliding_window(4, 1), ValueError, "does not fit"),
        (lambda a: a.sliding_window(2, 1, step=0), ValueError, "step=0"),
        (lambda a: bx.Layout(2, 1, 0.5), TypeError, "0.5"),
    ],
)
def test_bad_moves(move, error, message):
    with pytest.raises(error, match=message):
        move(bx.Layout.contiguous((2, 3)))
