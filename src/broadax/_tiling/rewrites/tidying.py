"""The rewrites that only take something away: calls, dead code, duplicates and idle pins."""

from jax.extend import core
from jax.interpreters import partial_eval

from ..._jaxpr.duplicates import without_duplicates
from ..._jaxpr.equations import equation
from ..._jaxpr.graph import Op
from ..._jaxpr.inlining import inlined
from ..._jaxpr.primitives import CUSTOM_CALLS, primitive
from ..analysis.precheck import precheck
from ..analysis.signatures import SIGNATURES, unstretched
from ..markers import pin_p
from ..options import Setting
from ..report import log
from .driver import Changes, Site, rewrite


def calls(jaxpr: core.Jaxpr, setting: Setting) -> core.Jaxpr:
    """Inlines them. No derivative can be taken any more, so custom ones need not stay whole."""
    flat = inlined(jaxpr, lambda x: x.primitive in CUSTOM_CALLS or setting.options.opens(x))
    # JAX has dropped the dead code of a straight run already, unless `plan` is lowering it.
    is_tidy = flat is jaxpr and precheck(flat).is_straight and not log.is_on()
    return flat if is_tidy else dead_code(flat, setting)


def dead_code(jaxpr: core.Jaxpr, _: Setting) -> core.Jaxpr:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def duplicates(jaxpr: core.Jaxpr, _: Setting) -> core.Jaxpr:
    """A backward pass repeats parts of the forward pass. In one run they are the same array."""
    new = without_duplicates(jaxpr, SIGNATURES)
    return new if len(new.eqns) < len(jaxpr.eqns) else jaxpr


@rewrite(lambda eqn, _: eqn.primitive is pin_p)
def idle_pins(pin: Op, _: Site) -> Changes:
    """In the run that finds the extreme to keep, a pin would put it where it is already."""
    own, kept = (unstretched(x)[0] for x in pin.operands[1:])
    same = equation(pin.eqn, primitive("stop_gradient"), pin.eqn.invars[0], *pin.eqn.outvars)
    return {pin: [same]} if kept.made_from == [own] else {}
