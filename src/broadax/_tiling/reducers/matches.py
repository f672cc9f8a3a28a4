"""The reducer that counts the elements which equal their extreme, as the gradient of `min` does.

It runs along with the extreme, and so spares a sweep.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from jax import lax

from ..._arrays.reductions import joined_counts
from ..analysis.signatures import JOINS, neutral
from ..ir.jobs import Job, makers_in, total_type
from ..tiles.spans import Spans
from .reducer import Arrays, Reducer

MATCHES = {"count of max": "max", "count of min": "min"}
"""Its two names, each with that of its extreme."""


class MatchCount(Reducer):
    """For a job that stands for `(d == d.min(axis)).sum(axis)`. Its state is the two of them."""

    size = 2

    def start(self) -> Sequence[np.ndarray]:
        extreme = neutral(MATCHES[str(self.job.reducer)], self.job.operands[0].value.dtype)
        return [extreme, np.zeros((), total_type(self.job))]

    def update(self, state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        return joined_counts(JOINS[MATCHES[str(self.job.reducer)]], state, share)


def counting_forms(jobs: Sequence[Job], sinks: Sequence[Job]) -> Iterator[tuple[Job, Job]]:
    """Each sink that is such a count, and a job with its result that does without the extreme."""
    makers = makers_in(jobs)
    for sink in (x for x in sinks if x.op.primitive is lax.reduce_sum_p and len(x.reduced) == 1):
        cast = makers.get(sink.operands[0])
        test = (
            cast
            and cast.op.primitive is lax.convert_element_type_p
            and makers.get(cast.operands[0])
        )
        if not (cast and test and test.op.primitive is lax.eq_p):
            continue
        scores, extreme = test.operands[0], makers.get(test.operands[1])
        if not (extreme and extreme.op.primitive in (lax.reduce_max_p, lax.reduce_min_p)):
            continue
        is_alike = set(scores.dims) == set(sink.dims) and extreme.reduced == sink.reduced
        if is_alike and extreme.operands == (scores,):
            name = f"count of {extreme.reducer}"
            yield sink, replace(sink, operands=(scores,), reducer=name, fused=(test, cast, sink))
