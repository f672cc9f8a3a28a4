"""A differentiable short-time Fourier transform, checked against SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal

import broadax as bx

RATE, WINDOW, HOP = 16_000, 400, 160
hann = signal.get_window("hann", WINDOW)


def stft(x):
    return jnp.fft.rfft(bx.sliding_window_view(x, WINDOW, -1, step=HOP) * hann)


def scipy_stft(x):
    transform = signal.ShortTimeFFT(hann, HOP, RATE, phase_shift=None)
    return transform.stft(x, p0=0, p1=(len(x) - WINDOW) // HOP + 1, k_offset=WINDOW // 2).T


def energy(spectrum):
    return (spectrum.real**2 + spectrum.imag**2).sum()


chirp = signal.chirp(np.arange(RATE) / RATE, 100, 1, 4000)
np.testing.assert_allclose(jax.jit(stft)(chirp), scipy_stft(chirp), atol=1e-3)
print(f"{stft(chirp).shape} frames and bins match SciPy's")

# The energy is quadratic, so a central difference of SciPy's transform is its exact derivative.
direction = chirp + np.random.default_rng(0).normal(size=RATE)
expected = (energy(scipy_stft(chirp + direction)) - energy(scipy_stft(chirp - direction))) / 2
got = np.asarray(jax.jit(jax.grad(lambda x: energy(stft(x))))(chirp)) @ direction
np.testing.assert_allclose(got, expected, rtol=1e-4)
print(f"the energy's derivative, {got:.0f}, matches SciPy's, {expected:.0f}")
