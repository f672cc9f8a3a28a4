"""The values of a tile that XLA:CPU should store, since it would compute them many times over."""

from collections import Counter
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from ..._cpu.tiles import SLOW_FUNCTIONS
from ..analysis.fusion import kind_of
from ..analysis.signatures import INDEXINGS
from ..ir.jobs import Job, Tensor, behind, makers_in


def worth_storing(jobs: Sequence[Job]) -> set[Tensor]:
    return _shared_indices(jobs) | _functions(jobs)


def _functions(jobs: Sequence[Job]) -> set[Tensor]:
    """The slow ones, and any that XLA may compute for each element of an array that repeats it."""
    largest = max(x.nbytes({}) for job in jobs for x in job.results)
    made = ((job.results[0], job.op.primitive) for job in jobs if kind_of(job.op) == "function")
    return {x for x, fn in made if x.dims and (fn in SLOW_FUNCTIONS or 4 * x.nbytes({}) <= largest)}


def _shared_indices(jobs: Sequence[Job]) -> set[Tensor]:
    """The integers between two lookups that several jobs read, such as the bounds of a search.

    XLA:CPU would compute them again for each lookup, from all lookups before.
    """
    later: set[Tensor] = set()
    for job in jobs:
        if job.op.primitive is lax.gather_p or not later.isdisjoint(job.operands):
            later.update(x for x in job.results if x.computed)
    makers = makers_in(job for job in jobs if job.results[0] in later)
    indices = (job.operands[1] for job in jobs if job.op.primitive in INDEXINGS)
    readers = Counter(x for job in jobs for x in job.operands)
    between = later & behind(indices, makers)
    return {x for x in between if readers[x] > 1 and jnp.issubdtype(x.value.dtype, jnp.integer)}
