"""Programs with one accumulation each. All take a small array, and random terms of any shape."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax

from tests.oracles import BF16, normal, pullback

TERMS = normal((32, 32, 32, 4), BF16) + BF16(0.5)
BIAS = jnp.zeros(4, BF16)


def rows(g):
    return g.reshape(-1, 4)


def add(bias, x):
    return x + bias


def through(fn, shaped=lambda g: g):
    """The gradient of the bias in `fn(bias, x)`, given the terms as the cotangent."""
    return lambda bias, g: pullback(lambda b: fn(b, jnp.ones_like(shaped(g))), bias, shaped(g))


@jax.custom_jvp
def add_with_jvp(bias, x):
    return x + bias


add_with_jvp.defjvp(lambda primals, tangents: (add(*primals), add(*tangents)))


@jax.custom_vjp
def add_with_vjp(bias, x):
    return x + bias


add_with_vjp.defvjp(
    lambda *args: (add(*args), None), lambda _, g: (lax.reduce_sum(g, (0, 1, 2)), g)
)


def inside_custom_jvp(bias, g):
    fn = jax.custom_jvp(through(add))
    fn.defjvp(lambda primals, tangents: (fn(*primals), tangents[0]))
    return fn(bias, g)


def inside_custom_vjp(bias, g):
    fn = jax.custom_vjp(through(add))
    fn.defvjp(lambda *args: (fn(*args), None), lambda _, ct: (ct, None))
    return fn(bias, g)


def inside_while(bias, g):
    step = lambda state: (state[0] + 1, through(add)(state[1], g))  # noqa: E731
    return lax.while_loop(lambda state: state[0] < 2, step, (0, bias))[1]


def scanned(step):
    return lambda bias, x: lax.map(lambda row: step(bias, row), x)


def ties(pick):
    def fn(bias, g):
        zeros = jnp.zeros_like(g)
        return pullback(lambda x: pick(x + zeros), zeros, rows(g)[0])[0, 0, 0]

    return fn


def checkpoint(fn):
    """JAX chooses the kind of `checkpoint` as it wraps a function."""
    return lambda *args: jax.checkpoint(fn)(*args)


def named(fn):
    return jax.named_scope("rematted_computation")(fn)


SUMS = {
    "plain": through(add),
    "explicit": through(lambda bias, x: jnp.broadcast_to(bias, x.shape)),
    "jit": through(jax.jit(jax.jit(add))),
    "where": through(lambda bias, x: jnp.where(x > 0, bias, x)),
    "cond": through(lambda bias, x: lax.cond(x.ravel()[0] > 0, add, lambda _, x: x, bias, x)),
    "checkpoint": through(checkpoint(checkpoint(add))),
    "vmap": through(jax.vmap(add, (None, 0))),
    "custom_jvp": through(add_with_jvp),
    "custom_vjp": through(add_with_vjp),
    "in a scan": through(scanned(add), lambda g: g[None]),
    "in a scope with checkpoint's name": through(named(add)),
    "the same, in checkpoint": through(checkpoint(named(add))),
    "the same, around checkpoint": through(named(checkpoint(add))),
    "inside while_loop": inside_while,
    "inside checkpoint": checkpoint(through(add)),
    "inside custom_jvp": inside_custom_jvp,
    "inside custom_vjp": inside_custom_vjp,
    "inside custom_vjp under vmap": lambda b, g: jax.vmap(inside_custom_vjp)(b[None], g[None])[0],
    "second order": through(
        lambda b, x: jax.grad(checkpoint(lambda x: ((x + b) ** 2 / 2).sum()))(x)
    ),
    "of gradients, afterwards": lambda b, g: lax.reduce_sum(
        pullback(jnp.negative, g, -g).transpose(1, 0, 2, 3), (0, 1, 2)
    ),
    "ties of max": ties(lambda x: x.max((0, 1, 2))),
    "ties of min, in jit": ties(jax.jit(lambda x: x.min((0, 1, 2)))),
    "ties in checkpoint": ties(checkpoint(lambda x: x.max((0, 1, 2)))),
}


def lookup(pick, size):
    def fn(bias, g):
        ids = jnp.arange(len(rows(g)[:4096])) % 2
        table = jnp.zeros((size, 4), g.dtype)
        return pullback(lambda table: pick(table, ids), table, rows(g)[:4096])[1]

    return fn


SCATTERS = {
    "index": lookup(operator.getitem, 2),
    "take": lookup(functools.partial(jnp.take, axis=0), 2),
    "few rows of many": lookup(operator.getitem, 10_000),
    "few rows, by vmap": lookup(jax.vmap(operator.getitem, (None, 0)), 10_000),
}


def one_gradient(bias, row):
    return pullback(lambda b: b * row, bias, jnp.ones_like(row))


def microbatches(step):
    def fn(bias, g):
        body = lambda total, row: (step(total, one_gradient(bias, row)), None)  # noqa: E731
        return lax.scan(body, jnp.zeros_like(bias), rows(g)[:2048])[0]

    return fn


def counted(steps):
    def fn(bias, g):
        step = lambda i, total: total + jax.jit(one_gradient)(bias, rows(g)[i])  # noqa: E731
        return lax.fori_loop(0, steps(g), step, jnp.zeros_like(bias))

    return fn


def nested_microbatches(bias, g):
    def inner(total, batch):
        step = lambda total, row: (total + one_gradient(bias, row), None)  # noqa: E731
        return lax.scan(step, total, batch)[0], None

    return lax.scan(inner, jnp.zeros_like(bias), g.reshape(-1, 2, 4))[0]


def with_refs(bias, g):
    total = jax.new_ref(jnp.zeros_like(bias))
    jax.vjp(lambda b: scanned(add)(b, rows(g)), bias)[1].with_refs(total)(rows(g))
    return total[...]


def read_from_a_ref(bias, x):
    ref = jax.new_ref(bias)
    return lax.map(lambda row: row + ref[...], x)


def added_to_a_ref(bias, g):
    total = jax.new_ref(jnp.zeros_like(bias))

    def step(row):
        total[...] += one_gradient(bias, row)

    lax.map(step, rows(g))
    return jax.freeze(total)


CARRIES = {
    "a constant": through(scanned(add), rows),
    "used twice": through(scanned(lambda bias, row: bias * 0.5 + bias * 0.5), rows),
    "in jit": through(scanned(jax.jit(add)), rows),
    "in checkpoint": through(scanned(checkpoint(add)), rows),
    "nested": through(scanned(scanned(add)), lambda g: g.reshape(-1, 2, 4)),
    "nested, long inside": through(scanned(scanned(add)), lambda g: g.reshape(2, -1, 4)),
    "microbatches": microbatches(jnp.add),
    "scaled": microbatches(lambda total, g: g / 4 + total),
    "subtracted": microbatches(operator.sub),
    "added in jit": microbatches(jax.jit(operator.add)),
    "cast there and back": microbatches(lambda t, g: t + g.astype(jnp.float32).astype(g.dtype)),
    "skipped by where": microbatches(lambda t, g: jnp.where(g[0] < 2, t + g, t)),
    "skipped by cond": microbatches(lambda t, g: lax.cond(g[0] < 2, lambda: t + g, lambda: t)),
    "added by index": microbatches(lambda total, g: total.at[1].add(g[0]) + g),
    "fori_loop": counted(lambda g: 2048),
    "while_loop": counted(lambda g: 2048 + (g.ravel()[0] > 99)),
    "nested microbatches": nested_microbatches,
    "with_refs": with_refs,
    "read from a ref": through(read_from_a_ref, rows),
    "added to a ref": added_to_a_ref,
}


def uneven(g):
    """A large term at each end, beside which a 16-bit total loses the others."""
    return jnp.maximum(rows(g)[:96], 1).at[::95].set(1000)


def unrolled(bias, x):
    with jax.disable_jit():
        return scanned(add)(bias, x)


def summed_in_python(plus):
    return lambda bias, g: functools.reduce(plus, [one_gradient(bias, row) for row in uneven(g)])


REUSES = {
    "returned many times": lambda b, g: pullback(lambda b: [b] * 512, b, list(rows(g)[:512])),
    "a Python loop": through(lambda bias, x: jnp.stack([row + bias for row in x]), uneven),
    "a scan under disable_jit": through(unrolled, uneven),
    "microbatches in Python": summed_in_python(operator.add),
    "the same, added in jit": summed_in_python(jax.jit(operator.add)),
}


def pooled(start, combine, peak=0):
    def fn(bias, g):
        x = rows(g)[:1024].at[511].set(peak)
        pool = lambda x: lax.reduce_window(x, start, combine, (512, 1), (1, 1), "VALID")  # noqa: E731
        return pullback(pool, x, rows(g)[:513])[511]

    return fn


WINDOWS = {
    "cumsum": lambda bias, g: pullback(
        lambda x: x.cumsum(0), rows(g)[:16], jnp.maximum(rows(g)[:16], 1.5).at[::15].set(700)
    )[0],
    "average pooling": pooled(0.0, lax.add),
    "max pooling": pooled(-jnp.inf, lax.max, peak=99),
}

BY_KIND = {"sum": SUMS, "scatter": SCATTERS, "carry": CARRIES, "reuse": REUSES, "window": WINDOWS}
CASES = {f"{kind}: {name}": fn for kind, cases in BY_KIND.items() for name, fn in cases.items()}
