"""What a run is told besides its equations."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from .._jaxpr.graph import Op, Value

Exits: TypeAlias = tuple[tuple[tuple[str, int], str], ...]
"""Why results leave a run, by the line that makes them: JAX's transforms change all else."""


class Terms(NamedTuple):
    max_bytes: int | None
    exits: Exits = ()
    """Only for the reasons that the user is given. A result without one is returned."""

    def __repr__(self) -> str:
        return f"max_bytes={self.max_bytes}"

    def exit_of(self, value: Value) -> str | None:
        known = self.exits and isinstance(value.maker, Op)
        return dict(self.exits).get(value.maker.place()) if known else None  # type: ignore[union-attr]


def exits_for(reasons: Iterable[tuple[Value, str | None]]) -> Exits:
    pairs = ((x.maker.place(), why) for x, why in reasons if why and isinstance(x.maker, Op))
    return tuple(dict(pairs).items())
