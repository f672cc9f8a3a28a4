"""`Site`: one accumulation in a program."""

from collections.abc import Collection
from typing import NamedTuple

from .._integers.arguments import Size
from .._jaxpr.graph import Node, Op, Value


class Site(NamedTuple):
    """An accumulation whose result is a float of fewer than 32 bits."""

    kind: str
    what: str
    """The accumulation, in a user's words."""
    op: Op
    """Where to report it; `op.place()` is its source line."""
    terms: Size | None
    """The most terms in one total, or `None` if that is decided while it runs."""
    backward: bool
    """Whether it adds up gradients, in a backward pass or after one."""
    term: Value
    total: Value
    nodes: Collection[Node]
    """All that makes, holds or passes on the running total."""
    partials: Collection[Value] = ()
    """The running total, on its way between those nodes."""
    narrow: bool = True
    """False for a sum by broadax, which adds in float32 and only rounds its result."""
