"""Eager statistics of a table, as in a notebook. Nearly every op is compiled for a single use."""

import jax.numpy as jnp
import numpy as np

table = jnp.asarray(np.random.default_rng(1).gamma(2, size=(50_000, 12)), jnp.float32)
scores = (table - table.mean(0)) / table.std(0)
components = jnp.linalg.eigvalsh(scores.T @ scores / len(table))
quartiles = jnp.percentile(table, jnp.array([25, 50, 75]), axis=0)
counts = jnp.histogram(table[:, 0], 40)[0]
outliers = (jnp.abs(scores) > 3).any(1).mean()
print(float(components.max() + quartiles.sum() + counts.argmax() + outliers + jnp.cumsum(table[:, 1])[-1] / 1e4))
