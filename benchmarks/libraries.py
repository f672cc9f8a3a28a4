"""`fast` around other libraries' public interfaces. It needs the `science` extra.

Each program is checked and timed beside stock JAX at 3,000 float32 points, and then run at 40,000,
where stock JAX is only compiled. Name some programs to run only those.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg

import broadax as bx

from .idioms import compiled, difference, distances
from .timing import describe_machine, race, seconds, show

ITERATIONS = 10
OTT_STEPS = {"min_iterations": ITERATIONS, "max_iterations": ITERATIONS}


def divergence(x, y):
    from ott.geometry.pointcloud import PointCloud
    from ott.tools.sinkhorn_divergence import sinkhorn_divergence

    return sinkhorn_divergence(PointCloud, x, y + 1, epsilon=1.0, solve_kwargs=OTT_STEPS)[0]


def primal_cost(x, y):
    """Its gradient solves a linear system, by lineax.

    The default solver, CG, tests for a breakdown against a bound that grows with the size. In
    float32 it gives up at 9,000 points, in stock JAX too.
    """
    import lineax as lx
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear
    from ott.solvers.linear.implicit_differentiation import ImplicitDiff

    implicit = ImplicitDiff(solver_kwargs={"nonsym_solver": lx.BiCGStab, "rtol": 1e-3})
    geometry = PointCloud(x, y + 1, epsilon=1.0)
    return linear.solve(geometry, implicit_diff=implicit, **OTT_STEPS).primal_cost


def covariance(scale, x):
    from tinygp import kernels

    kernel = kernels.Matern32(scale, kernels.L2Distance()) + 0.5 * kernels.ExpSquared(2 * scale)
    return kernel(x, x) / len(x) + jnp.eye(len(x))


def gaussian_process(x, y):
    """The fit to the data in its likelihood, and the derivative of that by the length scale."""

    def fit(scale):
        k = covariance(scale, x)
        return y[:, 0] @ cg(lambda v: k @ v, y[:, 0], maxiter=ITERATIONS)[0]

    return jax.value_and_grad(fit)(1 + y[0, 1] ** 2)


def by_lineax(as_matrix):
    def fit(x, y):
        import lineax as lx

        tag, b = lx.positive_semidefinite_tag, y[:, 0]
        if as_matrix:
            operator = lx.MatrixLinearOperator(covariance(1.0, x), tag)
        else:
            operator = lx.FunctionLinearOperator(
                lambda v: covariance(1.0, x) @ v, jax.typeof(b), tag
            )
        return b @ lx.linear_solve(operator, b, lx.CG(1e-3, 1e-3)).value

    return fit


def particles(x):
    """Their positions in a box of unit density, its displacement and its shift."""
    from jax_md import space

    side = len(x) ** (1 / 3)
    return (100 * x) % side, *space.periodic(side)


def dynamics(x, y):
    """Five steps of a mixture of soft spheres."""
    from jax_md import energy, simulate

    positions, displacement, shift = particles(x)
    species, sizes = np.arange(len(x)) % 2, jnp.array([[1.0, 1.2], [1.2, 1.4]])
    potential = energy.soft_sphere_pair(displacement, species=species, sigma=sizes)
    start, step = simulate.nve(potential, shift, 1e-2)
    state = start(jax.random.key(0), positions, kT=1e-2)
    return jax.lax.fori_loop(0, 5, lambda _, state: step(state), state).velocity


def pair_correlation(x, y):
    from jax_md import quantity

    positions, displacement, _ = particles(x)
    return quantity.pair_correlation(displacement, jnp.linspace(0.5, 3, 8), 0.1)(positions).mean(0)


def density(x, y):
    return jax.nn.logsumexp(-distances(y, x), 1).sum() - (x**2).sum() / 2


def sampler(x, y, wrap=lambda fn: fn):
    """A step of Hamiltonian Monte Carlo, over the centres of a mixture."""
    import blackjax

    hmc = blackjax.hmc(wrap(lambda x: density(x, y)), 1e-2, jnp.ones(x.size), 4)
    return hmc.step(jax.random.key(0), hmc.init(x))[1].proposal.position


def stein(x, y):
    """A step of Stein variational gradient descent, with a kernel of a fixed width."""
    import blackjax
    import optax

    score = jax.grad(lambda point: -((point - y[0]) ** 2).sum())
    svgd = blackjax.svgd(score, optax.sgd(0.1), update_kernel_parameters=lambda state: state)
    return svgd.step(svgd.init(x, {"length_scale": 1.0})).particles - x


def optimiser(x, y, wrap=lambda fn: fn):
    """Two steps of L-BFGS, whose line search is a `while_loop`."""
    import optax

    loss, solver = wrap(lambda x: -density(x, y)), optax.lbfgs()

    def step(_, carry):
        x, state = carry
        value, gradient = optax.value_and_grad_from_state(loss)(x, state=state)
        updates, state = solver.update(
            gradient, state, x, value=value, grad=gradient, value_fn=loss
        )
        return optax.apply_updates(x, updates), state

    return jax.lax.fori_loop(0, 2, step, (x, solver.init(x)))[0] - x


def programs():
    """By name: the stock program, and the one with `fast`."""
    losses = {
        "OTT's divergence": divergence,
        "OTT's primal cost": primal_cost,
        "lineax, a function": by_lineax(False),
        "lineax, a matrix": by_lineax(True),
    }
    for name, loss in losses.items():
        yield f"{name}, fast(grad)", jax.grad(loss), bx.fast(jax.grad(loss))
        yield f"{name}, grad(fast)", jax.grad(loss), jax.grad(bx.fast(loss))
    others = {
        "tinygp and cg": gaussian_process,
        "JAX MD's dynamics": dynamics,
        "JAX MD's pair correlation": pair_correlation,
        "BlackJAX's SVGD": stein,
    }
    for name, fn in others.items():
        yield name, fn, bx.fast(fn)
    for name, fn in ("BlackJAX's HMC", sampler), ("optax's L-BFGS", optimiser):
        yield f"{name}, fast around", fn, bx.fast(fn)
        yield f"{name}, fast inside", fn, lambda x, y, fn=fn: fn(x, y, bx.fast)


def points(count):
    return list(jnp.asarray(np.random.default_rng(0).normal(size=(2, count, 3)), jnp.float32))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="a part of the name is enough")
    parser.add_argument("--compile-only", action="store_true", help="run nothing at 40,000 points")
    options = parser.parse_args()
    describe_machine()
    small, large = points(3000), points(40_000)
    for name, stock, fast in programs():
        if options.names and not any(part in name for part in options.names):
            continue
        try:
            (theirs, _), (ours, _) = compiled(stock, small), compiled(fast, small)
        except ImportError as error:  # JAX MD needs Flax NNX, which some releases of JAX break
            show(name, f"not run: {error}")
            continue
        times = race({"stock": lambda f=theirs: f(*small), "fast": lambda f=ours: f(*small)}, 2)
        error = difference(theirs, ours, small)
        (_, before), (program, after) = compiled(stock, large), compiled(fast, large)
        row = f"{times['fast'] / times['stock']:.2f} of {times['stock']:5.2f} s, error {error:.0e};"
        row += f"  {before / 1024:4.0f} GiB -> {after:3.0f} MiB"
        if not options.compile_only:
            time, result = seconds(lambda f=program: jax.block_until_ready(f(*large)))
            assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
            row += f", {time:.0f} s"
        show(name, row)


if __name__ == "__main__":
    main()
