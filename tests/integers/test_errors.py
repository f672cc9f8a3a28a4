import pickle

import jax.numpy as jnp
import pytest

import broadax as bx


def message(call, *args, **kwargs):
    with pytest.raises(bx.BroadcastError) as caught:
        call(*args, **kwargs)
    return str(caught.value)


def test_broadcasting_to_in_full():
    assert message(bx.broadcast_to, jnp.ones((32, 3)), (32, 10, 3)).splitlines() == [
        "cannot broadcast (32, 3) to (32, 10, 3)",
        "",
        "               axis   0   1  2",
        "  from      (32, 3)   .  32  3",
        "  to    (32, 10, 3)  32  10  3",
        "                          ^",
        "",
        "Axis 1: 32 against 10. Only a size of 1 can be stretched.",
        "Shapes align on the right. (32, 3) fits (32, 10, 3) with axes=(0, 2): "
        "pass that to broadcast_to.",
    ]


@pytest.mark.parametrize(
    ("call", "args", "phrase"),
    [
        (bx.broadcast_shapes, [(32,), (32, 10)], "axes=0"),
        (bx.broadcast_shapes, [(32,), (32, 10)], "with each other"),
        (bx.broadcast_shapes, [(1,), (8, 3, 5, 5), (3,)], "axes=1"),
        (bx.broadcast_shapes, [(3, 4), (4, 3)], "transposed"),
        (bx.broadcast_axes, [(3, 4), (4, 3)], "transposed"),
        (bx.broadcast_axes, [(3, 1), (1, 4)], "do broadcast with each other"),
        (bx.broadcast_to, [jnp.ones((4, 3)), (3,)], "use sum_to_shape"),
        (bx.broadcast_to, [jnp.ones((1, 1)), (1,)], "never removes an axis"),
        (bx.broadcast_to, [jnp.ones(1), ()], "jnp.squeeze"),
        (bx.sum_to_shape, [jnp.ones((4, 3)), (2, 3)], "cannot sum (4, 3) to (2, 3)"),
        (bx.sum_to_shape, [jnp.ones((4, 3)), (4,)], "axes=0: pass that to sum_to_shape"),
        (bx.sum_to_shape, [jnp.ones(3), (4, 3)], "use broadcast_to"),
    ],
)
def test_the_likely_fix_is_offered(call, args, phrase):
    assert phrase in message(call, *args)


def test_no_fix_is_invented():
    assert message(bx.broadcast_shapes, (3,), (4,)).endswith("or one of them 1.")


def test_the_drawing_follows_axes():
    assert "  from    (3,)  3  ." in message(bx.broadcast_to, jnp.ones(3), (2, 3), axes=0)


@pytest.mark.parametrize("axes", [2, -1, -4, (0,), (1, 0), (0, 0), (0, 3), (0, -3)])
def test_bad_axes_are_named(axes):
    with pytest.raises(ValueError, match="axes=") as caught:
        bx.broadcast_to(jnp.ones((2, 2)), (2, 2, 2), axes=axes)
    assert f"axes={axes}" in str(caught.value)


def test_the_error_is_a_value_error_that_survives_pickling():
    with pytest.raises(ValueError, match="cannot broadcast") as caught:
        bx.broadcast_shapes(2, 3)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (bx.BroadcastError, str(caught.value))


@pytest.mark.parametrize(
    ("shape", "target", "places"),
    [
        ((3, 6), (3, 2, 6, 6), "axes=(0, 2) or axes=(0, 3)"),
        ((4,), (4, 4, 4, 5), "axes=0, axes=1 or axes=2"),
        ((3, 6), (3, 6, 6, 2), "axes=0 or axes=(0, 2)"),
        ((1, 3, 1), (2, 2, 3, 2, 2), "axes=1"),  # where a size of 1 sits makes no difference
    ],
)
def test_every_place_that_fits_is_offered(shape, target, places):
    assert f" with {places}: " in message(bx.broadcast_axes, shape, target)


def test_countless_places_are_cut_short():
    text = message(bx.broadcast_axes, (2,) * 30, (2,) * 60 + (3,))
    assert "among others" in text
    assert text.count("axes=") < 20
    assert "axes=" not in message(bx.broadcast_axes, (2,) * 30 + (5,), (2,) * 60 + (3,))
