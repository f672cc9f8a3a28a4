"""What differs between platforms: bounds, prices, and what their compilers do well."""

from .accelerator import GPU, TPU
from .cpu import CPU
from .target import Target

_BY_PLATFORM = {"cpu": CPU, "cuda": GPU, "rocm": GPU, "gpu": GPU}


def target_for(platform: str, max_bytes: int | None = None) -> Target:
    """`platform` is JAX's name for it. One that we do not know gets the plainest loops."""
    return _BY_PLATFORM.get(platform, TPU).within(max_bytes)
