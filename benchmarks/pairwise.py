"""Float32 programs that broadcast and then reduce, as users write them.

Each takes its array library as `xp`, so the same source runs in JAX and in PyTorch.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def squared_distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def logsumexp(xp, x, axis):
    return jax.nn.logsumexp(x, axis) if xp is jnp else xp.logsumexp(x, axis)


def forces(xp, x, mass):
    d = x[None] - x[:, None]
    r2 = (d**2).sum(-1) + 0.01
    return (d * (mass / (r2 * xp.sqrt(r2)))[..., None]).sum(1)


def pair_potential(xp, x):
    index = xp.arange(len(x))
    s = (1 / (squared_distances(x, x) + 0.5)) ** 3
    return xp.where(index[:, None] < index, s * s - s, 0).sum()


def k_means(xp, centres, x):
    return xp.amin(squared_distances(x, centres), 1).mean()


def mixture(xp, means, log_scales, x):
    z = (x[:, None] - means) * xp.exp(-log_scales)
    return -logsumexp(xp, -0.5 * (z**2).sum(-1) - log_scales.sum(-1), 1).mean()


def gaussian_kernel(xp, x, y, v):
    return xp.exp(-squared_distances(x, y)) @ v


def chamfer(xp, x, y):
    d = squared_distances(x, y)
    return xp.amin(d, 0).mean() + xp.amin(d, 1).mean()


def l1_distances(xp, x, y):
    return xp.abs(x[:, None] - y).sum(-1)


def normalise(xp, x):
    return x / xp.sqrt((x**2).sum(-1, keepdims=True))


def colour_gain(xp, gain, images, targets):
    return ((images * gain - targets) ** 2).mean()


def cross_entropy(xp, logits, targets):
    return -((logits - logsumexp(xp, logits, -1)[:, None]) * targets).sum(-1).mean()


def layer_norm(xp, scale, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / xp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale


def numpyro_mixture(xp, means, x):
    import numpyro
    from numpyro import distributions as dist

    def model():
        centres = numpyro.sample("means", dist.Normal(0, 3).expand(means.shape).to_event(2))
        weights = dist.Categorical(logits=jnp.zeros(len(means)))
        with numpyro.plate("points", len(x)):
            components = dist.Normal(centres, 1).to_event(1)
            numpyro.sample("x", dist.MixtureSameFamily(weights, components), obs=x)

    return numpyro.infer.util.log_density(model, (), {}, {"means": means})[0]


class Problem(NamedTuple):
    fn: Callable
    shapes: list[tuple[int, ...]]
    pairs: int = 0
    """Zero if no broadcast is larger than the arguments."""

    def arguments(self):
        draws = np.random.default_rng(0)
        return [draws.normal(0.1, 0.7, shape).astype(np.float32) for shape in self.shapes]


def problems(scale=1):
    """With `scale` times the pairs."""
    n, many = round(6000 * scale**0.5), 120_000 * scale
    return {
        "forces": Problem(forces, [(n, 3), (n,)], n * n),
        "pair potential": Problem(pair_potential, [(n, 3)], n * n),
        "k-means": Problem(k_means, [(256, 3), (many, 3)], 256 * many),
        "mixture": Problem(mixture, [(256, 3), (256, 3), (many, 3)], 256 * many),
        "Gaussian kernel": Problem(gaussian_kernel, [(n, 3), (n, 3), (n,)], n * n),
        "Chamfer": Problem(chamfer, [(n, 3), (n, 3)], n * n),
        "NumPyro mixture": Problem(numpyro_mixture, [(256, 2), (many, 2)], 256 * many),
        "L1, 64 features": Problem(l1_distances, [(300, 64), (300, 64)]),
        "normalise": Problem(normalise, [(1_000_000, 3)]),
        "colour gain": Problem(colour_gain, [(3,), *[(32, 224, 224, 3)] * 2]),
        "cross-entropy": Problem(cross_entropy, [(400_000, 10)] * 2),
        "layer norm": Problem(layer_norm, [(768,), (4096, 768)]),
    }


def attention(xp, q, k, v):
    return jax.nn.softmax(q @ k.mT / 8) @ v


def feed_forward(xp, up, down, x):
    return jax.nn.gelu(x @ up) @ down


UNSUITED = {
    "attention": Problem(attention, [(8, 2048, 64)] * 3),
    "feed-forward": Problem(feed_forward, [(128, 2048), (2048, 128), (16_384, 128)]),
    "kernel, 16 features": Problem(gaussian_kernel, [(2000, 16), (2000, 16), (2000,)]),
}
"""A matmul makes their large array, or stock JAX already fuses most of it away."""


def loss_of(fn):
    """A scalar whose gradient reads all of the result of `fn`."""

    def loss(*args):
        result = fn(*args)
        return ((result - 1) ** 2).sum() if result.ndim else result

    return loss
