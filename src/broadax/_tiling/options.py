"""What the compiler is told besides a program."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from .._jaxpr.inlining import is_choice_for_kernels, is_plain_call
from .._jaxpr.locations import place_of
from .._jaxpr.parameters import Eqn
from .._jaxpr.primitives import run_p
from .targets import target_for
from .targets.target import Target

Exits: TypeAlias = tuple[tuple[tuple[str, int] | None, str], ...]
"""Why each result has to leave its run, for `plan`'s reasons.

A result is known by its file and line, which outlast JAX's transforms. The entry for `None` stands
for all small results, which a `vmap` may yet make large.
"""


class Options(NamedTuple):
    """The parameter that a run carries beside its jaxpr."""

    max_bytes: int | None
    exits: Exits = ()
    steps: int = 1
    """How often the `scan`s around it run it. Their gradient stacks what it keeps so many times."""
    fixed: frozenset[int] = frozenset()
    """The numbers of its inputs that are the same in each of those steps."""
    residuals: int = 0
    """If a derivative has split it into a forward and a backward run: the bytes of large matmuls
    that stock JAX would hold between the two. Both see this, and so agree on whether to tile."""
    is_checkpointed: bool = False
    """Whether a `checkpoint` that saves nothing is around it. Its backward pass then repeats it."""

    def __repr__(self) -> str:
        return f"max_bytes={self.max_bytes}"

    def for_inputs(self, old: Iterable[int]) -> "Options":
        """For a run whose first inputs had these numbers."""
        return self._replace(fixed=frozenset(i for i, was in enumerate(old) if was in self.fixed))

    def exit_of(self, maker: Eqn) -> str | None:
        exits = dict(self.exits)
        return exits.get(place_of(maker), exits.get(None)) if exits else None

    def opens(self, eqn: Eqn) -> bool:
        """Whether it is a call whose equations can be merged into a run with these options."""
        if eqn.primitive is run_p:
            return eqn.params["options"].max_bytes in (None, self.max_bytes)
        return is_plain_call(eqn) or is_choice_for_kernels(eqn)


def exits_for(makers: Mapping[Any, Eqn], why: Callable[[Any, Eqn], str], least: int) -> Exits:
    """For the variables in `makers`. One is large from `least` bytes on, at four an element."""
    sizes = {var: 4 * var.aval.size for var in makers}
    small = max((var for var in makers if sizes[var] <= least), key=sizes.__getitem__, default=None)
    exits: dict[Any, str] = {} if small is None else {None: why(small, makers[small])}
    exits |= {place_of(eqn): why(var, eqn) for var, eqn in makers.items() if sizes[var] > least}
    return tuple(exits.items())


class Setting(NamedTuple):
    """What a stage of the pipeline is told."""

    options: Options
    target: Target
    devices: int | None = None
    """On a mesh, how many it has."""
    is_body: bool = False
    """Whether the program is the body of control flow, in one that is being wrapped too."""

    @property
    def least(self) -> int:
        return self.target.bounds.least

    @property
    def has_library(self) -> bool:
        """Whether to suit the program to a kernel library. A mesh keeps stock JAX's operations."""
        return self.target.has_kernel_library and not self.devices


def early_setting(options: Options, is_body: bool = False) -> Setting:
    """For what is decided before the platform is known. None tiles smaller arrays than the CPU."""
    target = target_for("cpu", options.max_bytes)
    bounds = target.bounds._replace(steps=options.steps)
    return Setting(options, target._replace(bounds=bounds), is_body=is_body)
