"""`"low-precision-sum"`: gradients are added up in fewer than 32 bits."""

import math
from collections.abc import Iterator

from ..._precision.kinds import find_sites
from ..._precision.site import Site
from ..survey import Sighting, Survey
from .rule import Alarm, Rule


def _length(site: Site) -> float:
    return site.terms if isinstance(site.terms, int) else math.inf


def _longest_first(survey: Survey) -> Iterator[Alarm]:
    sites = (site for site in find_sites(survey.program) if site.backward and site.narrow)
    for site in sorted(sites, key=_length, reverse=True):
        dtype = site.total.dtype
        terms = f", with {site.terms:,} terms" if isinstance(site.terms, int) else ""
        problem = (
            f"The backward pass accumulates {site.what} in {dtype}{terms}."
            if site.op.backward
            else f"Gradients are added up in {dtype}, as {site.what}{terms}."
        )
        yield Sighting(site.op, site.what, (site.term.shape,), site.total.shape, ()), problem


_ADVICE = (
    "To accumulate in float32, put the gradient or the whole step inside `precise`: "
    "`bx.precise(jax.grad(loss))`, `bx.precise(step)`. `bx.measure` says what that gains."
)
RULE = Rule(_longest_first, _ADVICE, _ADVICE)
