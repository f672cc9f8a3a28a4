"""What the releases 28b2704 and 9079361 offered still works. The first made the pickles."""

import importlib.metadata
import inspect
import pickle
from functools import reduce
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import broadax as bx

MOVES = {
    "broadcast_to": lambda self, shape, *, axes=None: ...,
    "transpose": lambda self, axes=None: ...,
    "flip": lambda self, axis=None: ...,
    "reshape": lambda self, shape: ...,
    "sliding_window": lambda self, window_shape, axis=None, *, step=1: ...,
    "__getitem__": lambda self, key: ...,
}
FIRST = {
    "align_shapes": lambda *shapes: ...,
    "as_strided": lambda x, shape, strides, offset=0: ...,
    "audit": lambda fn, /, *args, **kwargs: ...,
    "broadcast_arrays": lambda *xs, core_ndim=0: ...,
    "broadcast_axes": lambda shape, target: ...,
    "broadcast_left": lambda x, batch_shape: ...,
    "broadcast_like": lambda x, other, *, axes=None: ...,
    "broadcast_shapes": lambda *shapes: ...,
    "broadcast_strides": lambda shape, target, *, strides=None: ...,
    "broadcast_to": lambda x, shape, *, axes=None, out_sharding=None: ...,
    "broadcast_views": lambda *xs: ...,
    "can_broadcast": lambda *shapes: ...,
    "can_broadcast_to": lambda shape, target: ...,
    "contiguous_strides": lambda shape: ...,
    "elementwise": lambda fn, *, core_ndim=0: ...,
    "expand": lambda x, shape: ...,
    "explain": lambda *shapes: ...,
    "precise": lambda fn: ...,
    "sliding_window_view": lambda x, window_shape, axis=None, *, step=1: ...,
    "strict": lambda fn: ...,
    "sum_like": lambda x, other, *, axes=None: ...,
    "sum_to_shape": lambda x, shape, *, axes=None, dtype=None: ...,
    "view": lambda x: ...,
    "Report": lambda broadcasts, findings: ...,
    "Layout": lambda shape, strides, offset=0: ...,
    "Layout.contiguous": lambda shape: ...,
    "Layout.position": lambda self, index: ...,
    "View": lambda base, layout: ...,
    "View.materialize": lambda self: ...,
    "View.sum": lambda self, axis=None: ...,
    **{f"{owner}.{name}": old for owner in ("Layout", "View") for name, old in MOVES.items()},
}


def finding(
    operation, operand_shapes, shape, filename, lineno, backward, rule, message, library=None
): ...
def view_sum(self, axis=None, dtype=None, out=None, keepdims=False, initial=None, where=None): ...


ENTRY = "operation operand_shapes shape filename lineno backward"
SECOND = FIRST | {
    "fast": lambda fn, *, max_bytes=None: ...,
    "fold": lambda windows, shape, axis=None, *, step=1, dilation=1: ...,
    "measure": lambda fn, /, *args, **kwargs: ...,
    "precise": lambda fn, *, forward=False, kinds=None: ...,
    "sliding_window_view": lambda x, window_shape, axis=None, *, step=1, dilation=1: ...,
    "strict": lambda fn, *, rules=("outer",): ...,
    "watch": lambda action="warn", *, rules=None: ...,
    "Finding": finding,
    "View.sum": view_sum,
    **dict.fromkeys(
        ("Layout.sliding_window", "View.sliding_window"),
        lambda self, window_shape, axis=None, *, step=1, dilation=1: ...,
    ),
}
RELEASES = {"28b2704": FIRST, "9079361": SECOND}


@pytest.mark.parametrize(("release", "name"), [(r, name) for r in RELEASES for name in RELEASES[r]])
def test_a_signature_has_only_gained_optional_arguments_at_its_end(release, name):
    old, new = (
        [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]
        for fn in (RELEASES[release][name], reduce(getattr, name.split("."), bx))
    )
    assert new[: len(old)] == old
    assert all(default is not inspect.Parameter.empty for *_, default in new[len(old) :])


@pytest.mark.usefixtures("default_promotion")
def test_attributes_and_operators_are_still_there():
    report = bx.audit(lambda a, b: a - b, jnp.ones((2, 1)), jnp.ones(2))
    measurement = bx.measure(lambda x: jax.lax.reduce_sum(x, (0,)), jnp.ones(999, jnp.bfloat16))
    binary = "add sub mul truediv floordiv mod pow"
    special = f"{binary} neg pos abs eq ne lt le gt ge len iter bool array jax_array"
    for value, names in [
        (report, "broadcasts findings _repr_html_"),
        (report.broadcasts[0], ENTRY),
        (report.findings[0], f"{ENTRY} rule message library"),
        (measurement, "outputs sites device _repr_html_"),
        (measurement.outputs[0], "path error precise_error"),
        (measurement.sites[0], "kind filename lineno terms backward error"),
        (bx.explain(1), "shapes shape _repr_html_"),
        (bx.Layout(1, 1), "shape strides offset"),
        (bx.view(1), "base layout shape strides offset ndim size dtype"),
        (bx.view(1), " ".join(f"__{name}__" for name in special.split())),
        (bx.view(1), " ".join(f"__r{name}__" for name in binary.split())),
    ]:
        assert [name for name in names.split() if not hasattr(value, name)] == []
    assert isinstance(bx.explain(1), bx.Explanation)
    assert isinstance(measurement, bx.Measurement)
    assert isinstance(report.findings[0], bx.Finding)
    assert issubclass(bx.BroadcastWarning, UserWarning)


@pytest.mark.usefixtures("default_promotion")
def test_a_watch_is_a_context_and_a_decorator():
    with bx.watch("record") as report:
        jnp.ones((2, 1)) - jnp.ones(2)
    assert isinstance(report, bx.Report)
    with pytest.raises(bx.BroadcastError):
        bx.watch("raise")(lambda a, b: a - b)(jnp.ones((2, 1)), jnp.ones(2))


def stored(name):
    return pickle.loads((Path(__file__).parent / f"{name}.pickle").read_bytes())


def test_a_stored_layout_opens():
    assert {stored("layout")} == {bx.Layout((4, 2, 3), (0, 3, -1), 2)}


def test_a_stored_view_opens():
    view = stored("view")
    assert (view.layout, view.dtype) == (bx.Layout((2, 4), (2, -1), 3), jnp.bfloat16)
    np.testing.assert_array_equal(jax.jit(bx.View.materialize)(view), [[3, 2, 1, 0], [5, 4, 3, 2]])


def test_a_stored_error_opens():
    error = stored("error")
    assert type(error) is bx.BroadcastError
    assert isinstance(error, ValueError)
    assert str(error).startswith("cannot broadcast (32, 3) to (32, 10, 3)\n")
    assert str(error).endswith("pass that to broadcast_to.")


def test_the_version_is_that_of_the_installed_package():
    assert bx.__version__ == importlib.metadata.version("broadax")
