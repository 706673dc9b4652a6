"""Two thousand steps of a damped wave on a grid, with its energy read back every hundred."""

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def advance(state):
    def step(_, state):
        u, v = state
        v = 0.999 * v + 0.2 * (sum(jnp.roll(u, by, axis) for by in (-1, 1) for axis in (0, 1)) - 4 * u)
        return u + v, v

    state = jax.lax.fori_loop(0, 100, step, state)
    return state, (state[1] ** 2).mean()


state, total = tuple(np.random.default_rng(4).standard_normal((2, 700, 700), np.float32)), 0.0
for _ in range(20):
    state, energy = advance(state)
    total += float(energy)
print(total)
