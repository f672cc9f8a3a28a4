"""Carrying out a read plan with the steps that are tuned for XLA:CPU."""

import jax

from ..._cpu import windows
from ..._cpu.sums import add_in_a_loop, opaque_zero
from ..._integers.read_plan import Overlap, ReadPlan, Step
from .general import General, Then, diagonal_sums, positions


class Cpu(General):
    max_waste = windows.MAX_WASTE

    def read(self, x: jax.Array, plan: ReadPlan) -> jax.Array:
        return (
            windows.slice_patches(x, plan) if windows.are_patches(plan) else super().read(x, plan)
        )

    def take(self, x: jax.Array, step: Step) -> jax.Array:
        if not (isinstance(step, Overlap) and step.is_windows):
            return super().take(x, step)
        (count, width), (hop, _) = step.shape, step.strides
        return windows.slice_windows(x, step.axis, positions((count,), (hop,)), width)

    def tries_taps(self, plan: ReadPlan) -> bool:
        return windows.taps_pay(plan)

    def add_blocks(self, blocks: jax.Array, step: Overlap, then: Then) -> jax.Array:
        if windows.suits_one_loop(step.strides[0], blocks.shape[step.axis + 1]):
            return windows.add_in_one_loop(blocks, step.axis, then)
        return then(diagonal_sums(blocks, step.axis, opaque_zero(blocks.dtype), add_in_a_loop))
