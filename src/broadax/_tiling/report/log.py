"""Telling the logger, and whoever is recording, what has become of each large array."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..._jaxpr.locations import place_of
from ..._jaxpr.parameters import Eqn
from ..analysis.values import maker_of
from ..options import Options
from .decisions import Decision, named, reason_of

logger = logging.getLogger("broadax.fast")

_STAYS = "not tiled: %s: %s %s"
_records: ContextVar[list[Decision] | None] = ContextVar("broadax_records", default=None)


@contextmanager
def recording() -> Iterator[list[Decision]]:
    """Collects the decisions of all that is lowered inside, each with its reason in words."""
    records: list[Decision] = []
    token = _records.set(records)
    try:
        yield records
    finally:
        _records.reset(token)


def is_recording() -> bool:
    return _records.get() is not None


def is_on() -> bool:
    return is_recording() or logger.isEnabledFor(logging.INFO)


def tell(decisions: Iterable[Decision], options: Options) -> None:
    for decision in decisions:
        value, ops, _, tile, passes = decision
        reason = reason_of(decision, options)
        if (records := _records.get()) is not None:
            records.append(decision._replace(cause=reason))
        if tile is None:
            logger.info(_STAYS, _lines([maker_of(value).eqn]), named(value), reason)
        else:
            how = f"{passes} pass{'es' * (passes != 1)} over tiles of {list(tile)}"
            logger.info("tiled: %s: %s in %s", _lines(op.eqn for op in ops), named(value), how)


def never_run(reduction: Eqn, reason: str) -> None:
    """Tells the logger of a reduction that no run may hold."""
    if logger.isEnabledFor(logging.INFO):
        logger.info(_STAYS, _lines([reduction]), named(reduction.invars[0].aval), reason)


def _lines(eqns: Iterable[Eqn]) -> str:
    return ", ".join(f"{file}:{line}" for file, line in sorted(set(map(place_of, eqns))))
