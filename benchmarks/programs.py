"""`precise` on whole gradient steps, and what `precise` and `audit` cost while tracing."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import broadax as bx
from broadax._jaxpr.graph import Program
from broadax._precision.precise import rewrite

from . import models
from .timing import describe_machine, race, seconds


def bias_errors(grads, reference):
    errors = {}
    for (path, got), exact in zip(
        jax.tree.leaves_with_path(grads), jax.tree.leaves(reference), strict=True
    ):
        name = jax.tree_util.keystr(path[1:], simple=True, separator="/")
        # Softmax ignores a key bias, so that gradient is zero and has no relative error.
        if name.endswith("bias") and "/key/" not in name:
            errors[name] = float(np.linalg.norm(got - exact) / np.linalg.norm(exact))
    return errors


def steps(problem, rounds=25):
    results = {}
    for dtype in ("float32", "bfloat16"):
        loss, args = problem(jnp.dtype(dtype))
        gradients = {"stock": jax.grad(loss), "precise": bx.precise(jax.grad(loss))}
        programs = {name: jax.jit(fn).lower(*args).compile() for name, fn in gradients.items()}
        calls = {name: partial(program, *args) for name, program in programs.items()}
        results[dtype] = {name: call() for name, call in calls.items()}
        stock, precise = race(calls, rounds).values()
        before, after = (p.memory_analysis().temp_size_in_bytes for p in programs.values())
        print(
            f"{problem.__name__}, {dtype}: stock {1e3 * stock:.1f} ms, {before / 2**20:.0f} MiB; "
            f"precise takes {precise / stock:.2f} of the time, {after / before:.2f} of the scratch"
        )
    stock, precise = (
        bias_errors(g, results["float32"]["stock"]) for g in results["bfloat16"].values()
    )
    for name in stock:
        print(
            f"  {name:44} error: stock {stock[name]:6.1%}, precise {precise[name]:5.1%}, "
            f"{stock[name] / precise[name]:5.1f} times closer"
        )


def tracing(layers):
    model = models.Transformer(jnp.bfloat16, layers)
    tokens = jax.ShapeDtypeStruct((4, 16), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)

    def gradient():  # a new function each time, so that no trace is reused
        return jax.grad(lambda params, tokens: model.apply(params, tokens).sum())

    calls = {
        "trace": lambda: jax.make_jaxpr(gradient())(params, tokens),
        "precise": lambda: jax.make_jaxpr(bx.precise(gradient()))(params, tokens),
        "audit": lambda: bx.audit(gradient(), params, tokens),
    }
    rounds = [[seconds(call)[0] for call in calls.values()] for _ in range(3)]
    trace, precise, audit = np.min(rounds, axis=0)
    jaxpr = calls["trace"]()
    (rewriting,) = race({"rewrite": lambda: rewrite(Program(jaxpr))}, rounds=9).values()
    print(
        f"{layers:3} layers: tracing {trace:.2f} s, the rewrite {1e3 * rewriting:.0f} ms; "
        f"over tracing, precise takes {precise / trace:.2f} and audit {audit / trace:.2f}"
    )


def main():
    describe_machine()
    steps(models.cnn)
    steps(models.transformer)
    steps(models.large_transformer, rounds=5)
    steps(models.unrolled_gru)
    tracing(10)
    tracing(100)


if __name__ == "__main__":
    main()
