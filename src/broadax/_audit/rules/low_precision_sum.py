"""`"low-precision-sum"`: gradients are added up in fewer than 32 bits."""

import math
from collections.abc import Iterator

from ..._precision.kinds import find_sites
from ..._precision.site import Site
from ..notes import Advice
from ..sightings import Alarm, Sighting
from ..survey import Survey
from ..trails import Trail

_ADVICE = (
    "To accumulate in float32, put the gradient or the whole step inside `precise`: "
    "`bx.precise(jax.grad(loss))`, `bx.precise(step)`. `bx.measure` says what that gains."
)


def _length(site: Site) -> float:
    return site.terms if isinstance(site.terms, int) else math.inf


def find(survey: Survey) -> Iterator[Alarm]:
    """The longest first."""
    sites = (site for site in find_sites(survey.program) if site.backward and site.narrow)
    for site in sorted(sites, key=_length, reverse=True):
        dtype = site.total.dtype
        terms = f", with {site.terms:,} terms" if isinstance(site.terms, int) else ""
        problem = (
            f"The backward pass accumulates {site.what} in {dtype}{terms}."
            if site.op.backward
            else f"Gradients are added up in {dtype}, as {site.what}{terms}."
        )
        trail = Trail(given=survey.origin_of(site.term).trail.shaped)
        seen = Sighting(site.op, site.what, (site.term.shape,), site.total.shape, (), [trail])
        op, note = seen.alarm(problem, Advice(_ADVICE, _ADVICE))
        yield op, note._replace(backward=True)
