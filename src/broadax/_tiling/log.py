"""Telling the logger, and whoever is recording, what has become of each large array."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .._jaxpr.graph import Op, Value
from .decisions import Decision, named, reason_of
from .terms import Terms

logger = logging.getLogger("broadax.fast")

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


def is_on() -> bool:
    return _records.get() is not None or logger.isEnabledFor(logging.INFO)


def tell(decisions: Iterable[Decision], terms: Terms) -> None:
    for decision in decisions:
        value, ops, _, tile, passes = decision
        reason = reason_of(decision, terms)
        if (records := _records.get()) is not None:
            records.append(decision._replace(cause=reason))
        if tile is None:
            stays(value, str(reason))
        else:
            how = f"{passes} pass{'es' * (passes != 1)} over tiles of {list(tile)}"
            logger.info("tiled: %s: %s in %s", _lines(ops), named(value), how)


def stays(value: Value, reason: str) -> None:
    """Tells the logger alone."""
    if logger.isEnabledFor(logging.INFO) and isinstance(value.maker, Op):
        logger.info("not tiled: %s: %s %s", _lines([value.maker]), named(value), reason)


def _lines(makers: Iterable[object]) -> str:
    places = {op.place() for op in makers if isinstance(op, Op)}
    return ", ".join(f"{file}:{line}" for file, line in sorted(places))
