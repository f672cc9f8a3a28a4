import jax
import jax.numpy as jnp
import numpy as np
import pytest

import broadax as bx
from broadax._drawing.diagram import FAULT_STYLE, STRETCH_STYLE, Diagram, Row


def test_a_mismatch_reads_as_its_error_does():
    explanation = bx.explain((32,), (32, 10))
    with pytest.raises(bx.BroadcastError) as caught:
        bx.broadcast_shapes((32,), (32, 10))
    assert (explanation.shape, str(explanation)) == (None, str(caught.value))
    assert explanation._repr_html_().count(FAULT_STYLE) == 2


def test_stretched_axes_are_marked():
    explanation = bx.explain((8, 1, 1), (5, 3))
    assert explanation.shape == (8, 5, 3)
    assert "strides (1, 0, 0), growth 15x" in str(explanation)
    assert explanation._repr_html_().count(STRETCH_STYLE) == 3


def test_arrays_stand_for_their_shapes():
    column, labels = jnp.ones((4, 1)), jnp.arange(4)
    expected = bx.explain((4, 1), (4,))
    for other in (labels, np.ones(4), (4,), np.int64(4), jax.ShapeDtypeStruct((4,), "int32")):
        assert str(bx.explain(column, other)) == str(expected)
    jax.jit(lambda a, b: np.testing.assert_equal(bx.explain(a, b).shape, (4,)))(labels, labels)
    assert bx.explain(bx.view(column), jax.random.key(0)).shape == (4, 1)
    assert bx.explain(np.array([4, 1]), jnp.array([3])).shape == (4, 3)


def test_edge_shapes():
    (n,) = jax.export.symbolic_shape("n")
    assert "growth nx" in str(bx.explain((n, 1), 3))
    assert "growth 0x" in str(bx.explain(0, ()))
    assert bx.explain().shape == ()


def test_html_is_escaped():
    html = Diagram("<b>", (Row("<b>", (1,), note="<b>"),), remarks=("<b>",)).html()
    assert (html.count("<b>"), html.count("&lt;b&gt;")) == (0, 4)
