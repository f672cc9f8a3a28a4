import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import broadax as bx
from tests.oracles import shapes


@settings(max_examples=300)
@given(st.lists(shapes, max_size=4))
def test_common_shape_is_numpys(group):
    try:
        expected = np.broadcast_shapes(*group)
    except ValueError:
        assert not bx.can_broadcast(*group)
        with pytest.raises(bx.BroadcastError):
            bx.broadcast_shapes(*group)
    else:
        assert bx.can_broadcast(*group)
        assert bx.broadcast_shapes(*group) == expected


@settings(max_examples=300)
@given(shapes, shapes)
def test_one_way_rules_are_numpys(shape, target):
    try:
        expected = np.broadcast_to(np.zeros(shape, np.int8), target)
    except ValueError:
        assert not bx.can_broadcast_to(shape, target)
        for call in (bx.broadcast_axes, bx.broadcast_strides):
            with pytest.raises(bx.BroadcastError):
                call(shape, target)
    else:
        assert bx.can_broadcast_to(shape, target)
        if expected.size:
            strides = tuple(s * (n > 1) for s, n in zip(expected.strides, target, strict=True))
            assert bx.broadcast_strides(shape, target) == strides


def test_empty_axes():
    assert bx.broadcast_shapes((0, 5), (1, 5)) == (0, 5)
    assert bx.broadcast_axes((4, 1), (4, 0)) == (1,)
    assert bx.contiguous_strides((2, 0, 3)) == (0, 3, 1)


def test_new_axes_count_even_at_size_one():
    assert bx.broadcast_axes((1, 3), (1, 1, 3)) == (0,)


def test_alignment():
    assert bx.align_shapes() == ()
    assert bx.align_shapes((), 3, (2, 4)) == ((1, 1), (1, 3), (2, 4))


def test_given_strides_are_kept():
    assert bx.broadcast_strides((3, 1), (2, 3, 4), strides=(-2, 7)) == (0, -2, 0)
    with pytest.raises(ValueError, match="one entry for each axis"):
        bx.broadcast_strides((3,), (3,), strides=(1, 1))


@pytest.mark.parametrize(
    "make",
    [tuple, list, lambda s: range(2, 4), np.array, jnp.array, lambda s: tuple(map(np.int8, s))],
)
def test_any_sequence_of_integers_is_a_shape(make):
    result = bx.broadcast_shapes(make((2, 3)))
    assert result == (2, 3)
    assert {type(size) for size in result} == {int}


@pytest.mark.parametrize("size", [2.0, True, np.True_, None, "2", np.float32(2), (2,)])
def test_other_sizes_are_refused_by_name_even_after_a_cached_call(size):
    x = jnp.ones((2, 2))
    for call in (
        bx.broadcast_shapes,
        lambda s: bx.broadcast_to(x, s),
        lambda s: bx.sum_to_shape(x, s),
    ):
        call((2, 2))
        with pytest.raises(TypeError) as caught:
            call((size, 2))
        assert repr(size) in str(caught.value)


@pytest.mark.parametrize("shape", ["12", b"12", {1, 2}, None, np.ones(2), np.ones((2, 2), int)])
def test_other_containers_are_refused(shape):
    with pytest.raises(TypeError, match="integers"):
        bx.broadcast_shapes(shape)


@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: (n, 2), lambda n: jnp.stack([n, n])])
def test_traced_sizes_are_refused_with_the_remedy(wrap):
    with pytest.raises(TypeError, match=r"must be static.*static_argnums"):
        jax.jit(lambda n: bx.broadcast_to(1.0, wrap(n)))(3)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ([(2, -3)], "negative size -3"),
        ([(1,) * 65], "limit is 64"),
        ([range(10**12)], "limit is 64"),
        ([(2**32, 2**31)], r"2\*\*63"),
        ([(2**32, 1), (2**31,)], r"2\*\*63"),
        ([(0, 2**63)], r"2\*\*63"),
    ],
)
def test_limits(group, message):
    with pytest.raises(ValueError, match=message):
        bx.broadcast_shapes(*group)


def test_symbolic_sizes():
    a, b = jax.export.symbolic_shape("a, b")
    assert bx.broadcast_shapes((a, 1), (1, b), (a, b)) == (a, b)
    assert bx.broadcast_axes((a, 1), (2, a, b)) == (0, 2)
    assert bx.contiguous_strides((2, a, b)) == (a * b, b, 1)
    assert bx.broadcast_strides((a, 1, b), (a, 3, b)) == (b, 0, 1)
    assert not bx.can_broadcast((a,), (3,))
    with pytest.raises(bx.BroadcastError, match="provably equal"):
        bx.broadcast_shapes((a,), (b,))
