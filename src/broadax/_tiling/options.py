"""What a run is told besides its equations."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from .._jaxpr.locations import place_of
from .._jaxpr.parameters import Eqn

Exits: TypeAlias = tuple[tuple[tuple[str, int] | None, str], ...]
"""Why results leave a run, by the line that makes them: JAX's transforms change all else.

The entry for `None` stands for the small results, which a `vmap` may yet make large.
"""


class Options(NamedTuple):
    max_bytes: int | None
    exits: Exits = ()
    """Only for the reasons that the user is given."""
    steps: int = 1
    """How often the `scan`s around it run it. Their gradient stacks what it keeps so many times."""
    fixed: frozenset[int] = frozenset()
    """The numbers of its inputs that are the same in each of those steps."""

    def __repr__(self) -> str:
        return f"max_bytes={self.max_bytes}"

    def for_inputs(self, old: Iterable[int]) -> "Options":
        """For a run whose first inputs had these numbers."""
        return self._replace(fixed=frozenset(i for i, was in enumerate(old) if was in self.fixed))

    def exit_of(self, maker: Eqn) -> str | None:
        exits = dict(self.exits)
        return exits.get(place_of(maker), exits.get(None)) if exits else None


def exits_for(makers: Mapping[Any, Eqn], why: Callable[[Any, Eqn], str], least: int) -> Exits:
    """For the variables in `makers`. One is large from `least` bytes on, at four an element."""
    sizes = {var: 4 * var.aval.size for var in makers}
    small = max((var for var in makers if sizes[var] <= least), key=sizes.__getitem__, default=None)
    exits: dict[Any, str] = {} if small is None else {None: why(small, makers[small])}
    exits |= {place_of(eqn): why(var, eqn) for var, eqn in makers.items() if sizes[var] > least}
    return tuple(exits.items())
