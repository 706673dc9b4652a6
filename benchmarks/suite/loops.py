"""Loops from several fields: ensembles, samplers, recurrences, solvers and stencils."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from suite.case import Cases, integers, normal, weight

LOOPS = Cases("loops")

_SEED = integers(below=1 << 30)

# Ensembles, whose elements are independent


@LOOPS.add(normal(8000, 4, scale=0.05), weight(4, 16), weight(16))
def cartpole_rollouts(states, hidden, output):
    def step(state, _):
        x, v, angle, spin = state
        push = jnp.tanh(state @ hidden) @ output
        turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (0.67 - 0.05 * jnp.cos(angle) ** 2)
        state = state + 0.005 * jnp.stack([v, push - 0.05 * turn * jnp.cos(angle), spin, turn])
        return state, -(x**2) - angle**2

    return jax.vmap(lambda state: lax.scan(step, state, length=100)[1].sum())(states)


@LOOPS.add((weight(3, 24), weight(24)), normal(2000, 3, scale=0.3))
def policy_gradient(parameters, states):
    """The weights are shared, so their gradient is a sum across the elements on every trip."""

    def cost(parameters, state):
        def step(s, _):
            torque = jnp.tanh(s @ parameters[0]) @ parameters[1]
            return s + 0.02 * jnp.stack([s[1], torque - jnp.sin(s[0]), -s[2]]), s @ s

        return lax.scan(step, state, length=50)[1].sum()

    return jax.grad(lambda p: jax.vmap(cost, (None, 0))(p, states).mean())(parameters)


@LOOPS.add(_SEED, normal(1000, 10))
def langevin_chains(seed, starts):
    def energy(x):
        return jnp.sum(x**2 / 2 + jnp.log1p((x[1:] - x[:-1]) ** 2).sum() / 10)

    def chain(key, x):
        def step(x, key):
            x = x - 0.01 * jax.grad(energy)(x) + 0.14 * jax.random.normal(key, x.shape)
            return x, x[0]

        return lax.scan(step, x, jax.random.split(key, 100))

    return jax.vmap(chain)(jax.random.split(jax.random.key(seed), len(starts)), starts)


@LOOPS.add(normal(60_000, dtype=np.float64), normal(60_000, dtype=np.float64))
def kepler_newton_f64(anomalies, shapes):
    def solve(mean, eccentricity):
        def error(e):
            return e - eccentricity * jnp.sin(e) - mean

        def step(e):
            return e - error(e) / (1 - eccentricity * jnp.cos(e))

        return lax.while_loop(lambda e: jnp.abs(error(e)) > 1e-12, step, mean)

    return jax.vmap(solve)(anomalies, 0.8 * jax.nn.sigmoid(shapes))


@LOOPS.add(normal(10_000, 3, scale=0.3))
def newton_systems(targets):
    def solve(target):
        def residual(x):
            return x + 0.3 * jnp.sin(jnp.roll(x, 1)) + 0.1 * x**3 - target

        def step(x):
            return x - jnp.linalg.solve(jax.jacfwd(residual)(x), residual(x))

        return lax.while_loop(lambda x: jnp.abs(residual(x)).max() > 1e-5, step, target)

    return jax.vmap(solve)(targets)


@LOOPS.add(integers(512, 96, below=4), integers(512, 96, below=4))
def edit_distances(first, second):
    def distance(a, b):
        def row(above, letter):
            def cell(left, inputs):
                up, diagonal, other = inputs
                return (jnp.minimum(jnp.minimum(left, up) + 1, diagonal + (other != letter)),) * 2

            cells = lax.scan(cell, above[0] + 1, (above[1:], above[:-1], b))[1]
            return jnp.append(above[0] + 1, cells), None

        return lax.scan(row, jnp.arange(len(b) + 1), a)[0][-1]

    return jax.vmap(distance)(first, second)


@LOOPS.add(normal(8, 8), normal(600, 120, 8))
def viterbi(transitions, scores):
    def decode(scores):
        def forward(best, score):
            paths = best[:, None] + transitions
            return paths.max(0) + score, paths.argmax(0)

        best, pointers = lax.scan(forward, scores[0], scores[1:])
        return lax.scan(lambda state, back: (back[state], state), best.argmax(), pointers, reverse=True)[1]

    return jax.vmap(decode)(scores)


@LOOPS.add(weight(48, 128), normal(100, 128, 16))
def lstm_gradient(weights, sequence):
    def loss(weights):
        def step(state, x):
            h, c = state
            i, f, g, o = jnp.split(jnp.concatenate([h, x], 1) @ weights, 4, 1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        start = jnp.zeros((sequence.shape[1], 32), sequence.dtype)
        return jnp.mean(lax.scan(step, (start, start), sequence)[1] ** 2)

    return jax.value_and_grad(loss)(weights)


@LOOPS.add(normal(300, 64, 4))
def mapped_potentials(clouds):
    return lax.map(lambda x: jnp.sum(lax.rsqrt(jnp.sum((x[:, None] - x) ** 2, -1) + 0.1)), clouds)


# Coupled loops


@LOOPS.add(normal(6000, 10), normal(6000))
def robust_regression(x, y):
    def loss(w):
        return jnp.mean(jnp.sqrt(1 + (x @ w - y) ** 2))

    return lax.fori_loop(0, 200, lambda _, w: w - 0.3 * jax.grad(loss)(w), jnp.zeros(10))


@LOOPS.add(normal(8000, 3))
def gaussian_mixture(points):
    def step(_, state):
        means, priors = state
        shares = jax.nn.softmax(jnp.log(priors) - jnp.sum((points[:, None] - means) ** 2, -1) / 2)
        return shares.T @ points / shares.sum(0)[:, None], shares.mean(0)

    return lax.fori_loop(0, 40, step, (points[:5], jnp.full(5, 0.2)))


@LOOPS.add(normal(500, 500), normal(500))
def power_iteration(matrix, start):
    def step(_, x):
        x = jnp.abs(matrix) @ x
        return x / jnp.linalg.norm(x)

    return lax.fori_loop(0, 200, step, jnp.abs(start))


@LOOPS.add(weight(384, 384), normal(500, 384))
def reservoir(weights, inputs):
    return lax.scan(lambda h, x: (jnp.tanh(0.8 * h @ weights + x),) * 2, inputs[0], inputs)[1]


@LOOPS.add(normal(200, 200))
def jacobi_small(load):
    def step(_, x):
        padded = jnp.pad(x, 1)
        return (load + padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]) / 4

    return lax.fori_loop(0, 500, step, load)


@LOOPS.add(normal(3000, 2000), normal(3000, 2000))
def wave_large(start, medium):
    def step(_, state):
        old, u = state
        laplacian = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u
        return u, 2 * u - old + speed * laplacian

    speed = 0.2 * jax.nn.sigmoid(medium)
    return lax.fori_loop(0, 24, step, (start, start))[1]


@LOOPS.add(normal(1500, 1500))
def heat_with_walls(start):
    def step(_, u):
        inner = u[1:-1, 1:-1]
        return u.at[1:-1, 1:-1].set(inner + 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner))

    return lax.fori_loop(0, 50, step, start)


@LOOPS.add(normal(2_000_000, scale=0.3))
def burgers_line(start):
    def step(_, u):
        flux = u * u / 2
        return (jnp.roll(u, 1) + jnp.roll(u, -1)) / 2 - 0.1 * (jnp.roll(flux, -1) - jnp.roll(flux, 1))

    return lax.fori_loop(0, 60, step, start)
