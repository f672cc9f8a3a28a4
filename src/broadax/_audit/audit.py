"""`audit` and `strict`: finding a program's broadcasts, and refusing the accidental ones."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from .._drawing.words import source_line
from .._integers.arguments import check_callable
from .._integers.errors import BroadcastError
from .._integers.explanation import broadcast_diagram
from .._jaxpr.calls import read_call
from .._jaxpr.graph import Op
from .._jaxpr.locations import caller_frame, file_and_line
from .._precision.kinds import find_sites
from .._precision.site import Site
from .report import Broadcast, Finding, Report
from .survey import Sighting, survey

Params = ParamSpec("Params")
Result = TypeVar("Result")


def _outer_message(seen: Sighting) -> str:
    operands = " and ".join(str(shape) for shape in seen.operand_shapes if shape)
    return (
        f"{operands} broadcast to {seen.shape}, which is larger than every operand. To pair them "
        "element by element, give them one shape: `x.squeeze(-1)`, or `y[:, None]`. If the outer "
        "product is meant, say so: add the axis yourself (`a[:, None] - b`), or call "
        "`bx.broadcast_arrays` first."
    )


def _narrow_message(site: Site) -> str:
    return (
        f"The backward pass accumulates {site.what} in {site.total.dtype}. To accumulate in "
        "float32, take the gradient inside `precise`: `bx.precise(jax.grad(loss))`."
        if site.op.backward
        else f"Gradients are added up in {site.total.dtype}, as {site.what}. To accumulate in "
        "float32, put the whole step inside `precise`: `bx.precise(step)`."
    )


def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Every broadcast in `fn(*args, **kwargs)`, and the suspect ones. Nothing is computed.

    Two rules make findings. `"outer"`: a result is larger than every operand, and nobody asked for
    that by adding an axis, by an explicit broadcast or by `vmap`. `"low-precision-sum"`: gradients
    are accumulated in fewer than 32 bits, where `precise` would by default use float32.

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
    program = read_call(fn, args, kwargs)
    sightings = survey(program)
    here, locate = caller_frame(), functools.cache(file_and_line)
    # Derivatives repeat an operation's broadcast, so each operation is judged once, going forward.
    forward = {seen.op.user_frame for seen in sightings if not seen.op.backward}
    reported = set()
    broadcasts = []
    findings: list[tuple[Op, Finding]] = []
    for seen in sightings:
        frame, backward = seen.op.user_frame, seen.op.backward
        entry = (seen.operation, seen.operand_shapes, seen.shape, *locate(frame or here), backward)
        broadcasts.append(Broadcast(*entry))
        if seen.accident and frame not in reported and not (backward and frame in forward):
            reported.add(frame)
            findings.append((seen.op, Finding(*entry, "outer", _outer_message(seen))))
    for site in find_sites(program):
        if site.backward and site.narrow:
            place = locate(site.op.user_frame or here)
            entry = (site.what, (site.term.shape,), site.total.shape, *place, True)
            findings.append((site.op, Finding(*entry, "low-precision-sum", _narrow_message(site))))
    findings.sort(key=lambda pair: pair[0].number)
    return Report(broadcasts, [finding for _, finding in findings])


def _describe(finding: Finding) -> str:
    diagram = broadcast_diagram(finding.operand_shapes, finding.shape)
    headline = f"accidental broadcast at {finding.filename}:{finding.lineno}"
    headline += f"\n    {source_line(finding.filename, finding.lineno)}".rstrip()
    return replace(diagram, headline=headline, remarks=(*diagram.remarks, finding.message)).text()


def strict(fn: Callable[Params, Result]) -> Callable[Params, Result]:
    """`fn`, refusing to run if `audit` gives it an `"outer"` finding.

    Each call traces `fn` for the audit and then calls it as it is, so Python side effects happen
    twice. Under `jit` both happen while tracing, and the compiled program is that of `fn`.

    Raises:
        BroadcastError: When called, naming the line, its fix, and how to mark it as meant.

    Examples:
        >>> @bx.strict
        ... def distances(a, b):
        ...     return jnp.abs(a[:, None] - b)
        >>> distances(jnp.ones(3), jnp.ones(4)).shape
        (3, 4)
    """
    check_callable(fn, "strict")

    @functools.wraps(fn, updated=())
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        accidents = [f for f in audit(fn, *args, **kwargs).findings if f.rule == "outer"]
        if accidents:
            raise BroadcastError("\n\n".join(map(_describe, accidents)))
        return fn(*args, **kwargs)

    return wrapper
