"""Telling the user which lines were tiled, and why one was not."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._jaxpr.graph import Op, Value
from .regions import bytes_of, growth, needed_whole

if TYPE_CHECKING:
    from .loops import Loop
    from .schedule import Schedule

logger = logging.getLogger("broadax.fast")


def is_on() -> bool:
    return logger.isEnabledFor(logging.INFO)


def _lines(ops: Iterable[Op]) -> str:
    return ", ".join(f"{file}:{line}" for file, line in sorted({op.place() for op in ops}))


def _named(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


def left_alone(value: Value, reason: str) -> None:
    if is_on() and isinstance(value.maker, Op):
        logger.info("not tiled: %s: %s %s", _lines([value.maker]), _named(value), reason)


def tiled(loop: "Loop") -> None:
    if is_on():
        ops = [job.op for job in loop.step.jobs]
        values = [value for op in ops for value in op.results if value in loop.schedule.virtual]
        logger.info(
            "tiled: %s: %s in %d tiles, each %d of %d rows",
            _lines(ops),
            _named(max(values, key=bytes_of)),
            loop.count,
            loop.rows,
            loop.step.length,
        )


def sharded(schedule: "Schedule") -> None:
    for region in schedule.regions:
        left_alone(region.largest, SHARDED)


def stored(schedule: "Schedule") -> None:
    if not is_on():
        return
    ops, known = schedule.scope.ops, schedule.signatures.__contains__
    least = schedule.bounds.least
    wanted = growth(ops, known, least, ()).virtual & needed_whole(ops, known)
    for value in (value for op in ops for value in op.results if value in wanted):
        if bytes_of(value) > least:
            readers = [node for node in value.readers if isinstance(node, Op) and not known(node)]
            reason = "is returned, or passed to control flow or to an operation with an effect"
            left_alone(value, f"is read whole by `{readers[0].name}`" if readers else reason)
    for region in schedule.candidates:
        if not region.is_worth_tiling(schedule.bounds):
            left_alone(region.largest, "has long rows, and at this size is faster stored")


SHARDED = "may be sharded, and tiles would add communication; use `shard_map`"
