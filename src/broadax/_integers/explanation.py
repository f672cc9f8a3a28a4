"""`explain`: a picture of how shapes broadcast."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from .._drawing.diagram import Diagram, Row
from .arguments import Shape, as_shape
from .errors import mismatch_with
from .shapes import broadcast_axes, broadcast_strides, common_shape


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. It prints as aligned text, and shows as HTML in a notebook.

    Attributes:
        shapes: The shapes that were given.
        shape: Their common shape, or `None` if there is none.
    """

    shapes: tuple[Shape, ...]
    shape: Shape | None
    _diagram: Diagram = field(compare=False)

    def __repr__(self) -> str:
        return self._diagram.text()

    def _repr_html_(self) -> str:
        return self._diagram.html()


def _row(label: str, shape: Shape, common: Shape) -> Row:
    stretched = broadcast_axes(shape, common)
    growth = prod(common[axis] for axis in stretched)
    note = f"strides {broadcast_strides(shape, common)}, growth {growth}x"
    return Row(label, shape, stretched=stretched, note=note)


def broadcast_diagram(shapes: tuple[Shape, ...], common: Shape) -> Diagram:
    rows = [_row(f"shape {i}", shape, common) for i, shape in enumerate(shapes)]
    legend = ("* marks an axis that is new or stretched.",) * any(row.stretched for row in rows)
    headline = f"the common shape is {common}"
    return Diagram(headline, (*rows, Row("result", common)), remarks=legend)


def _may_list_sizes(x: Any) -> bool:
    is_known = isinstance(x, np.ndarray | np.generic | jax.Array) and not isinstance(x, Tracer)
    return is_known and x.ndim < 2 and jax.dtypes.issubdtype(x.dtype, np.integer)


def explain(*shapes: Any) -> Explanation:
    """How `shapes` broadcast: each one's stretched axes, strides and growth, or the fault.

    An array or a `jax.ShapeDtypeStruct` stands for its shape, unless all such arguments are
    concrete integer vectors or scalars: those are shapes themselves, as in other functions. A
    mismatch is explained, not raised.

    Examples:
        >>> bx.explain((8, 1), (3,))
        the common shape is (8, 3)
        <BLANKLINE>
                     axis   0   1
          shape 0  (8, 1)   8  1*  strides (1, 0), growth 3x
          shape 1    (3,)  .*   3  strides (0, 1), growth 8x
          result   (8, 3)   8   3
        <BLANKLINE>
        * marks an axis that is new or stretched.
    """
    if not all(_may_list_sizes(x) for x in shapes if hasattr(x, "shape")):
        shapes = tuple(x if isinstance(x, np.integer) else getattr(x, "shape", x) for x in shapes)
    checked = tuple(map(as_shape, shapes))
    common = common_shape(checked)
    diagram = mismatch_with(checked) if common is None else broadcast_diagram(checked, common)
    return Explanation(checked, common, diagram)
