"""A call as a program without state, whose first outputs are the floats to measure."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from .._compat import open_jaxpr
from .._internals import HIGH_LEVEL
from .._jaxpr.calls import trace_whole
from .._jaxpr.equations import with_equations
from .._jaxpr.graph import Op, Program
from .._jaxpr.primitives import primitive
from .._jaxpr.skeletons import is_array, leaves_with_paths, split


class Observed(NamedTuple):
    closed: Any
    arrays: list[Any]
    returned: list[str]
    """The paths of the first outputs, in the function's result."""
    written: list[str]
    """The paths of the next ones, in its arguments."""
    options: dict[str, Any]
    """What its `jit` asks of the compiler."""


def _is_ref(x: Any) -> bool:
    return isinstance(x, jax.Ref)


def _floats(tree: Any, root: str = "") -> Iterator[tuple[str, Any]]:
    for path, x in leaves_with_paths(tree):
        if is_array(x) and not _is_ref(x) and jnp.issubdtype(x.dtype, jnp.inexact):
            yield root + path, x


def _check_real(arrays: Sequence[Any]) -> None:
    for x in arrays:
        if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(
                f"measure runs its function, so it needs real arrays, not a {type(x).__name__}. "
                "Call it outside `jit`, `grad` and `vmap`, and give it the transformed function."
            )


def observe(fn: Callable[..., Any], args: Any, kwargs: Any) -> Observed:
    """Traces the call. The function sees copies of its arguments' containers and NNX objects."""
    arrays, call = split((args, kwargs))
    _check_real(arrays)
    returned: list[str] = []
    written: list[str] = []

    def noting(*args: Any, **kwargs: Any) -> Any:
        before = dict((*_floats(args, "args"), *_floats(kwargs, "kwargs")))
        result = fn(*args, **kwargs)
        results = list(_floats(result))
        seen = {id(x) for _, x in results}
        after = (*_floats(args, "args"), *_floats(kwargs, "kwargs"))
        writes = [(path, x) for path, x in after if x is not before.get(path) and id(x) not in seen]
        returned.extend(path for path, _ in results)
        written.extend(path for path, _ in writes)
        return [x for _, x in (*results, *writes)], result

    try:
        closed, _ = trace_whole(noting, arrays, call, False, "measure")
    except jax.errors.JAXTypeError as error:
        error.add_note("measure traces its function as `jit` does, with every array a tracer.")
        raise
    _check_real(closed.consts)
    closed, options = _without_options(_without_repeats(closed, len(returned) + len(written)))
    if any(map(_is_ref, (*closed.consts, *arrays))):
        names = {
            id(x): root + path
            for root, tree in (("args", args), ("kwargs", kwargs))
            for path, x in leaves_with_paths(tree)
        }
        closed, arrays, refs = _on_copies(closed, arrays, len(returned) + len(written))
        written += [names.get(id(ref), "a ref that it closes over") for ref in refs]
    if not returned and not written:
        raise ValueError("measure needs a function that returns or writes a float array")
    return Observed(closed, arrays, returned, written, options)


def _without_repeats(closed: Any, count: int) -> Any:
    """Drops the outputs that repeat the first `count`: a second reader would change `precise`."""
    jaxpr = open_jaxpr(closed)
    measured, rest = jaxpr.outvars[:count], jaxpr.outvars[count:]
    known = set(map(id, (*measured, *jaxpr.invars)))
    return with_equations(closed, jaxpr.eqns, [*measured, *(v for v in rest if id(v) not in known)])


def _without_options(closed: Any) -> tuple[Any, dict[str, Any]]:
    """Only the outermost `jit` can have compiler options, and that is ours."""
    options, eqns = {}, []
    for eqn in open_jaxpr(closed).eqns:
        if given := eqn.params.get("compiler_options_kvs"):
            options.update(given)
            eqn = eqn.replace(params=eqn.params | {"compiler_options_kvs": ()})
        eqns.append(eqn)
    return with_equations(closed, eqns), options


def _on_copies(closed: Any, arrays: Sequence[Any], count: int) -> tuple[Any, list[Any], list[Any]]:
    """A program that copies each ref from outside, its arguments, and the float refs it writes.

    Their last contents are put among the outputs, after the first `count`.
    """
    top, given = Program(closed).top, [*closed.consts, *arrays]
    changed = [
        i
        for i, value in enumerate((*top.constants, *top.inputs))
        if value.is_ref
        and jnp.issubdtype(value.dtype, jnp.inexact)
        and any(
            isinstance(node, Op) and node.primitive is not primitive("get")
            for alias in value.aliases()
            for node in alias.readers
        )
    ]

    def run(*contents: Any) -> list[Any]:
        inputs = [
            jax.new_ref(x) if _is_ref(old) else x for x, old in zip(contents, given, strict=True)
        ]
        fixed = len(top.constants)
        outputs = jax.core.eval_jaxpr(open_jaxpr(closed), inputs[:fixed], *inputs[fixed:])
        return [*outputs[:count], *(jax.freeze(inputs[i]) for i in changed), *outputs[count:]]

    contents = [x[...] if _is_ref(x) else x for x in given]
    return jax.make_jaxpr(run)(*contents), contents, [given[i] for i in changed]


def lowered(program: Program, arrays: Sequence[Any]) -> Program:
    """`program` without high-level primitives, whose types cannot be rewritten."""
    closed = program.top.body.jaxpr
    if not any(HIGH_LEVEL in op.eqn.params for op in program.ops):
        return program
    plain = jax.jit(core.jaxpr_as_fun(closed)).trace(*arrays).lojax.jaxpr
    before, after = ([a.shape for a in (*c.in_avals, *c.out_avals)] for c in (closed, plain))
    if before != after:
        raise TypeError(
            "measure cannot take or return an unreduced array in a program with high-level "
            "primitives, such as those of `jax_remat3`. Reshard it inside the function."
        )
    return Program(plain)
