"""One small jitted function, so that start-up is nearly all."""

import jax
import jax.numpy as jnp

print(float(jax.jit(lambda x: jnp.tanh(x).mean())(jnp.linspace(0, 3, 100))))
