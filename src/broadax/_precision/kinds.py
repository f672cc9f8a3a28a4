"""The table of accumulations. `precise` widens what it finds, and `audit` reports that."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from .._jaxpr.graph import Program, Value
from . import flow, reductions, totals
from .site import Site


class Kind(NamedTuple):
    find: Callable[[Program, set[Value]], Iterable[Site]]
    """From a program, and the values in it that are gradients."""
    default: bool = True


KINDS = {
    "sum": Kind(reductions.sums),
    "scatter": Kind(reductions.scatters),
    "carry": Kind(totals.carries),
    "reuse": Kind(totals.chains),
    "window": Kind(reductions.windows),
    "collective": Kind(reductions.collectives),
    "matmul": Kind(reductions.matmuls, default=False),
}
DEFAULT_KINDS = frozenset(name for name, kind in KINDS.items() if kind.default)


def find_sites(program: Program, kinds: Collection[str] = DEFAULT_KINDS) -> list[Site]:
    """The accumulations of these kinds, forward ones too, in program order."""
    gradients = flow.gradients(program)
    found = (
        site for name in KINDS if name in kinds for site in KINDS[name].find(program, gradients)
    )
    return sorted(found, key=lambda site: site.op.number)
