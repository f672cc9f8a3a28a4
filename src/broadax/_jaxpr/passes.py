"""Which transformations an equation came from, read off its name stack."""

from typing import NamedTuple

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
        for entry in eqn.source_info.name_stack.stack:
            if type(entry).__name__ == "Transform":
                transposes += entry.name == "transpose"
                jvps += entry.name == "jvp"
                vmaps += entry.name == "vmap"
            else:
                repeats += entry.name == "rematted_computation"
        return Context(transposes, jvps, vmaps, repeats)
