"""Every public function of `jax.numpy`, `jax.nn` and `jax.scipy`, on each call that it accepts."""

import functools
import importlib
import inspect
import pkgutil
import warnings
from itertools import product

import jax
import jax.numpy as jnp
import jax.scipy
import pytest

import broadax as bx

pytestmark = pytest.mark.usefixtures("default_promotion")

N = 6
VECTOR, COLUMN, MATRIX, SQUARE = (N,), (N, 1), (N, 4), (N, N)
WITH_OPTIONAL_ARRAYS = jnp.where, jnp.clip, jax.scipy.stats.norm.logpdf, jax.nn.leaky_relu
NOT_FOR_ARRAYS = {"load", "save", "savez", "fromfile", "set_printoptions", "printoptions"}


def public_functions():
    inside_scipy = pkgutil.walk_packages(jax.scipy.__path__, "jax.scipy.")
    modules = ["jax.numpy", "jax.numpy.linalg", "jax.numpy.fft", "jax.nn"]
    for name in [*modules, *(module.name for module in inside_scipy)]:
        for attribute, value in vars(importlib.import_module(name)).items():
            public = not attribute.startswith("_") and attribute not in NOT_FOR_ARRAYS
            if public and callable(value) and not inspect.isclass(value):
                yield f"{name}.{attribute}", value


FUNCTIONS = list({function: name for name, function in public_functions()}.items())
PARTS = 24
EXCEPTIONS = {
    ("broadcast_arrays", "shows the accident"),  # it is how one asks
    ("entropy", "shows the accident"),  # of `poisson`, whose `loc` only stretches the result
    ("take_along_axis", "keeps the mark"),  # its index needs the axis, so that is no mark
    *((name, "adds no mark") for name in ("exp1", "expn")),  # they add the axis after a loop
    ("polar", "keeps the mark"),  # it multiplies by the column, so the axis is needed
    # They do not read their argument, so its marks are not known.
    *((name, "adds no mark") for name in ("zeros_like", "ones_like", "empty_like")),
    *((name, "adds no mark") for name in ("imag", "isreal", "iscomplex")),
}


def specs(shapes, dtype):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


@functools.cache
def result_shape(fn, shapes, dtype):
    """That of the first result, or `None` if the call is refused."""
    try:
        return jax.tree.leaves(jax.eval_shape(lambda *xs: fn(*xs), *specs(shapes, dtype)))[0].shape
    except Exception:
        return None


def audited(fn, shapes, dtype):
    return {f.rule for f in bx.audit(lambda *xs: fn(*xs), *specs(shapes, dtype)).findings}


def watched(fn, shapes, dtype):
    def run(*args):
        with bx.watch("record") as report:
            fn(*args)
        found.update(finding.rule for finding in report.findings)

    found = set()
    jax.eval_shape(run, *specs(shapes, dtype))
    return found


def checks(fn, count, dtype):
    """Those that apply to `fn` with `count` arguments: a name, a program, and its right verdict."""

    def times(y, *args):
        return jax.tree.leaves(fn(*args))[0].astype(jnp.float32) * y

    vectors, columns, matrices, squares = (
        [shape] * count for shape in (VECTOR, COLUMN, MATRIX, SQUARE)
    )
    result = lambda shapes: result_shape(fn, tuple(shapes), dtype)  # noqa: E731
    for shapes in (vectors, squares, [SQUARE, *vectors[1:]])[: count + 1]:
        if result(shapes) is not None:
            yield "raises no alarm", fn, shapes, set()
    if result(columns) == COLUMN and result(matrices) == MATRIX:
        marked = lambda y, *xs: times(y, *(x[:, None] for x in xs))  # noqa: E731
        yield "keeps the mark", marked, [VECTOR, *vectors], set()
        yield "adds no mark", times, [VECTOR, *columns], {"outer"}
    if result(vectors) == VECTOR and result([COLUMN, *vectors[1:]]) == SQUARE:
        yield "shows the accident", fn, [COLUMN, *vectors[1:]], {"outer"}
        yield "allows it if marked", lambda x, *rest: fn(x[:, None], *rest), vectors, set()


def takes(fn, count):
    """Whether `count` arguments are enough, and leave alone the options such as `axis`."""
    parameters = list(inspect.signature(fn).parameters.values())
    required = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    starred = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return count == required or (count > required and (starred or fn in WITH_OPTIONAL_ARRAYS))


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.slow
def test_public_functions(part):
    faults, done = [], set()
    with warnings.catch_warnings(action="ignore"):  # of deprecated functions, and odd arguments
        for (fn, name), count in product(FUNCTIONS[part::PARTS], range(1, 5)):
            for dtype in ("float32", "int32") * takes(fn, count):
                applicable = list(checks(fn, count, dtype))
                for (check, program, shapes, right), look in product(
                    applicable, (audited, watched)
                ):
                    done.add(check)
                    excepted = (name.rpartition(".")[2], check) in EXCEPTIONS
                    if not excepted and look(program, shapes, dtype) != right:
                        faults.append(f"{name} of {shapes}, {look.__name__}: {check}")
                if applicable:
                    break
    assert len(done) == 5
    assert not faults, "\n".join(faults)
