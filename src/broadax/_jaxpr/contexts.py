"""Which transformations an equation came from, read off its name stack."""

from typing import NamedTuple

from .._internals import REPEATED_PASS, entries_of
from .parameters import Eqn


class Context(NamedTuple):
    """How many of each lie around an equation. A backward pass has a transpose and a jvp."""

    transposes: int = 0
    jvps: int = 0
    vmaps: int = 0
    remats: int = 0
    """Named scopes like the one in which `checkpoint` recomputes a forward pass for a backward."""

    def enter(self, eqn: Eqn) -> "Context":
        """The context of `eqn`, given that of its jaxpr."""
        transposes, jvps, vmaps, remats = self
        for name, is_transform in entries_of(eqn.source_info.name_stack):
            if is_transform:
                transposes += name == "transpose"
                jvps += name == "jvp"
                vmaps += name == "vmap"
            else:
                remats += name == REPEATED_PASS
        return Context(transposes, jvps, vmaps, remats)
