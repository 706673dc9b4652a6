"""The share of 20,000 noisy particles that cross a barrier, at five temperatures."""

import jax
import jax.numpy as jnp


@jax.jit
def crossed(key, temperature):
    def path(key):
        def step(x, key):
            return x + 0.01 * (x - x**3) + jnp.sqrt(0.02 * temperature) * jax.random.normal(key), None

        return jax.lax.scan(step, -1.0, jax.random.split(key, 400))[0]

    return (jax.vmap(path)(jax.random.split(key, 20_000)) > 0).mean()


print(sum(float(crossed(jax.random.key(n), 0.1 * n)) for n in range(1, 6)))
