"""Which transformations an equation came from, read off its name stack."""

from typing import NamedTuple

from .._internals import REPEATED_PASS, entries_of
from .parameters import Eqn


class Context(NamedTuple):
    transposes: int = 0
    jvps: int = 0
    vmaps: int = 0
    repeats: int = 0
    """Scopes named as `checkpoint` names the forward pass that it repeats in a backward pass."""

    def enter(self, eqn: Eqn) -> "Context":
        """The context of `eqn`, given that of its jaxpr."""
        transposes, jvps, vmaps, repeats = self
        for name, is_transform in entries_of(eqn.source_info.name_stack):
            if is_transform:
                transposes += name == "transpose"
                jvps += name == "jvp"
                vmaps += name == "vmap"
            else:
                repeats += name == REPEATED_PASS
        return Context(transposes, jvps, vmaps, repeats)
