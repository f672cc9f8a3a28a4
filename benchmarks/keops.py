"""The pairwise programs, rewritten by hand for KeOps."""

from . import pairwise


def rows(x):
    from pykeops.torch import LazyTensor

    return LazyTensor(x.reshape(len(x), 1, -1))


def columns(x):
    from pykeops.torch import LazyTensor

    return LazyTensor(x.reshape(1, len(x), -1))


def forces(x, mass):
    d = columns(x) - rows(x)
    r2 = (d**2).sum(-1) + 0.01
    return (d * (columns(mass) / (r2 * r2.sqrt()))).sum(1)


def pair_potential(x):
    index = x.new_tensor(range(len(x)))
    s = (1 / (rows(x).sqdist(columns(x)) + 0.5)) ** 3
    return ((columns(index) - rows(index) - 0.5).step() * (s * s - s)).sum(1).sum()


def nearest(x, y):
    """KeOps cannot differentiate a minimum, so its users look the nearest point up."""
    return ((x - y[rows(x).sqdist(columns(y)).argmin(1).ravel()]) ** 2).sum(-1).mean()


def mixture(means, log_scales, x):
    z = (rows(x) - columns(means)) * columns((-log_scales).exp())
    return -(-0.5 * (z**2).sum(-1) - columns(log_scales.sum(-1))).logsumexp(1).mean()


TWINS = {
    pairwise.forces: forces,
    pairwise.pair_potential: pair_potential,
    pairwise.k_means: lambda centres, x: nearest(x, centres),
    pairwise.mixture: mixture,
    pairwise.gaussian_kernel: lambda x, y, v: (-rows(x).sqdist(columns(y))).exp() @ v,
    pairwise.chamfer: lambda x, y: nearest(x, y) + nearest(y, x),
}
