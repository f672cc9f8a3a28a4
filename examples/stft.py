"""A differentiable short-time Fourier transform and its inverse, checked against SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal

import broadax as bx

RATE, WINDOW, HOP = 16_000, 400, 160
hann = signal.get_window("hann", WINDOW)


def stft(x):
    return jnp.fft.rfft(bx.sliding_window_view(x, WINDOW, -1, step=HOP) * hann)


def inverse_stft(spectrum, length):
    """The windowed frames, added back and divided by the squared windows that cover each sample."""
    frames = jnp.fft.irfft(spectrum, WINDOW) * hann
    total = bx.fold(frames, (*frames.shape[:-2], length), -1, step=HOP)
    cover = bx.fold(bx.broadcast_to(hann**2, frames.shape[-2:]), length, step=HOP)
    return total / jnp.where(cover > 0, cover, 1)


def scipy_stft(x):
    transform = signal.ShortTimeFFT(hann, HOP, RATE, phase_shift=None)
    return transform.stft(x, p0=0, p1=(len(x) - WINDOW) // HOP + 1, k_offset=WINDOW // 2).T


def energy(spectrum):
    return (spectrum.real**2 + spectrum.imag**2).sum()


chirp = signal.chirp(np.arange(RATE) / RATE, 100, 1, 4000)
np.testing.assert_allclose(jax.jit(stft)(chirp), scipy_stft(chirp), atol=1e-3)
print(f"{stft(chirp).shape} frames and bins match SciPy's")

# Hann windows fade out, so the first and last samples are lost.
restored, inside = inverse_stft(stft(chirp), RATE), slice(WINDOW, -WINDOW)
np.testing.assert_allclose(restored[inside], chirp[inside], atol=1e-5)
print(f"the inverse restores the signal to within {abs(restored - chirp)[inside].max():.0e}")

# The energy is quadratic, so a central difference of SciPy's transform is its exact derivative.
direction = chirp + np.random.default_rng(0).normal(size=RATE)
expected = (energy(scipy_stft(chirp + direction)) - energy(scipy_stft(chirp - direction))) / 2
got = np.asarray(jax.jit(jax.grad(lambda x: energy(stft(x))))(chirp)) @ direction
np.testing.assert_allclose(got, expected, rtol=1e-4)
print(f"the energy's derivative, {got:.0f}, matches SciPy's, {expected:.0f}")
