import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import broadax as bx
from tests.oracles import BF16, wide


@pytest.mark.parametrize("dtype", [np.float32, np.int64, ">f4", BF16])
@pytest.mark.parametrize(
    ("move", "stored"),
    [
        (lambda a: a, 120),
        (lambda a: a.reshape(10, 12).T[::-1], 120),
        (lambda a: a[::40], 3),
        (lambda a: np.broadcast_to(a[5:8], (1000, 3)), 3),
        (lambda a: sliding_window_view(a[::-2], 30), 60),
        (lambda a: a[3, ...], 1),
        (lambda a: a[:0], 0),
    ],
)
def test_numpy_arrays_are_copied_once_and_no_larger(move, stored, dtype):
    source = np.arange(120).astype(dtype)
    v, expected = bx.view(move(source)), wide(move(source))
    source[:] = 0
    assert v.base.size == stored
    np.testing.assert_array_equal(wide(v.materialize()), expected, strict=True)


def test_a_field_of_a_record_array():
    records = np.zeros(9, [("flag", "i1"), ("value", "f4")])
    records["value"] = range(9)
    windows = sliding_window_view(records["value"], 4)
    np.testing.assert_array_equal(bx.view(windows).materialize(), windows)


def test_a_mask_is_not_dropped():
    with pytest.raises(ValueError, match="masked"):
        bx.view(np.ma.array([1.0, 2.0], mask=[0, 1]))


def test_numpy_gets_a_read_only_view_of_the_base():
    base = jax.device_put(jnp.arange(6, dtype=BF16), jax.devices("cpu")[0])
    v = bx.view(base).flip().broadcast_to((4, 6))
    assert np.shares_memory(np.asarray(v), np.asarray(base))
    assert (np.asarray(v).strides, np.asarray(v).flags.writeable) == ((0, -2), False)
    assert np.array(v).flags.writeable


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16, torch.bool):
        source = torch.arange(12.0, requires_grad=True).to(dtype)
        tensor = source[2:].unfold(0, 5, 1).T.expand(10**9, 5, 6)
        v = bx.view(tensor)
        assert (v.shape, v.base.size) == (bx.broadcast_shapes(tensor.shape), 10)
        assert f"torch.{v.dtype}" == str(dtype)
        np.testing.assert_array_equal(wide(v[7]), tensor[7].detach().double().numpy())
    assert bx.view(torch.tensor(1 + 2j).conj()).materialize() == 1 - 2j
