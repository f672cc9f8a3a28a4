"""`fast` around 20 steps of OTT's Sinkhorn solver, between two clouds of 4,000 float32 points."""

import jax
from ott.geometry import pointcloud
from ott.solvers import linear

from .fast import measure
from .pairwise import Problem
from .timing import describe_machine, show


def transport_cost(x, y):
    geometry = pointcloud.PointCloud(x, y, epsilon=0.5)
    return linear.solve(geometry, min_iterations=20, max_iterations=20).reg_ot_cost


def main():
    describe_machine()
    args = jax.device_put(Problem(None, [(4000, 3)] * 2).arguments())
    for name, fn in ("cost", transport_cost), ("gradient", jax.grad(transport_cost)):
        row = measure(name, fn, args)
        show("time over stock JAX's", f"{row['fast'] / row['stock']:.2f}")


if __name__ == "__main__":
    main()
