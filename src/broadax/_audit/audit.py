"""`audit`: the broadcasts of a traced function, and the suspect ones."""

from collections.abc import Callable
from typing import Any

from .._integers.arguments import check_callable
from .._jaxpr.calls import read_call
from .._jaxpr.locations import callers
from .findings import alarms_in, as_broadcast, as_finding, broadcasts_in, operations_in
from .report import Report
from .rules import AUDITED
from .survey import survey
from .trails import Call


def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Every broadcast in `fn(*args, **kwargs)`, and the suspect ones. Nothing is computed.

    Three rules make findings. `"outer"`: two operands stretch each other to one length, and nobody
    asked for that by adding an axis, by an explicit broadcast or by `vmap`. `"misaligned"`: a
    reduction of an array meets that array on the wrong axes. `"low-precision-sum"`: gradients are
    accumulated in fewer than 32 bits, where `precise` would by default use float32.

    Args:
        fn: The function to trace. To see its backward pass, give `jax.grad(fn)`.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        **kwargs: Its keyword arguments.

    Examples:
        >>> def loss(prediction, target):
        ...     return jnp.mean((prediction - target) ** 2)
        >>> (finding,) = bx.audit(loss, jnp.ones((32, 1)), jnp.ones(32)).findings
        >>> finding.rule, finding.shape
        ('outer', (32, 32))
    """
    check_callable(fn, "audit")
    surveyed, call = survey(read_call(fn, args, kwargs)), Call(callers())
    findings = (as_finding(note.completed(call)) for note in alarms_in(surveyed, AUDITED))
    broadcasts = [as_broadcast(note, call.frames) for note in broadcasts_in(surveyed)]
    return Report(broadcasts, list(filter(None, findings)), operations_in(surveyed))
