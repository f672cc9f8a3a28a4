"""Telling the logger, and whoever is recording, what has become of each large array."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ..._jaxpr.graph import Op
from ..._jaxpr.locations import place_of
from ..._jaxpr.parameters import Eqn
from ..ir.loops import Nest
from ..options import Options, Setting
from .decisions import UNSEEN, Decision, named, other_chains, reason_of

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
        value, ops, _, tile, passes, _ = decision
        reason = reason_of(decision, options)
        if (records := _records.get()) is not None:
            records.append(decision._replace(cause=reason))
        if tile is None:
            logger.info(_STAYS, _lines([value.op.eqn]), named(value), reason)
        else:
            how = f"{passes} pass{'es' * (passes != 1)} over tiles of {list(tile)}{decision.saving}"
            logger.info("tiled: %s: %s in %s", _lines(op.eqn for op in ops), named(value), how)


def tell_of_run(
    steps: Iterable[Op | Nest],
    planned: Sequence[Decision],
    final: Sequence[Decision],
    setting: Setting,
    may_tile: bool,
) -> None:
    """The `final` decisions, which on a mesh differ from those `planned`, and all else that stays.

    Unless it `may_tile`, the schedule was made only for its reasons, and does not run.
    """
    if is_on():
        final = [x if may_tile or x.cause else Decision(x.value, x.ops, UNSEEN) for x in final]
        ops = (op for x in steps for op in ([x] if isinstance(x, Op) else [y.op for y in x.sinks]))
        others = other_chains(ops, planned, setting.target.bounds.tile, setting.options)
        tell([*final, *others], setting.options)


def never_run(reduction: Eqn, reason: str) -> None:
    """Tells the logger of a reduction that no run may hold."""
    if logger.isEnabledFor(logging.INFO):
        logger.info(_STAYS, _lines([reduction]), named(reduction.invars[0].aval), reason)


def _lines(eqns: Iterable[Eqn]) -> str:
    return ", ".join(f"{file}:{line}" for file, line in sorted(set(map(place_of, eqns))))
