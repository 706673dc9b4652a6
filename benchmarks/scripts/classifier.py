"""Three hundred steps of a small convolutional network, with momentum."""

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(2)
images, labels = rng.standard_normal((64, 24, 24, 3), np.float32), rng.integers(0, 10, 64)
weights = [rng.standard_normal(dims, np.float32) / 10 for dims in ((3, 3, 3, 24), (3, 3, 24, 48), (48, 10))]


def loss(weights, x):
    for kernel in weights[:-1]:
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC")))
    return -jax.nn.log_softmax(x.mean((1, 2)) @ weights[-1])[np.arange(len(labels)), labels].mean()


@jax.jit
def step(weights, speeds, x):
    value, slopes = jax.value_and_grad(loss)(weights, x)
    speeds = [0.9 * speed + slope for speed, slope in zip(speeds, slopes, strict=True)]
    return [w - 0.002 * speed for w, speed in zip(weights, speeds, strict=True)], speeds, value


speeds, batch = list(map(np.zeros_like, weights)), jnp.asarray(images)
for _ in range(300):
    weights, speeds, value = step(weights, speeds, batch)
print(float(value))
