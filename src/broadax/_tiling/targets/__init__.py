"""What differs between platforms: bounds, prices, and what their compilers do well."""

from .accelerator import ACCELERATOR
from .cpu import CPU
from .target import Target


def target_for(platform: str, max_bytes: int | None = None) -> Target:
    """`platform` is JAX's name for it, such as "cpu", "cuda" or "tpu"."""
    return (CPU if platform == "cpu" else ACCELERATOR).within(max_bytes)
