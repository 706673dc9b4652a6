"""Spectrograms of twelve recordings. Each has its own length, and so its own compile."""

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(3)
bands = rng.random((257, 40), np.float32)


@jax.jit
def loudness(frames, bands):
    return jnp.log1p(jnp.abs(jnp.fft.rfft(frames * jnp.hanning(512))) @ bands).mean()


print(sum(float(loudness(rng.standard_normal((n, 512), np.float32), bands)) for n in rng.integers(200, 2000, 12)))
