"""Families of functions for the sweep. Each draws its shapes and types, so that no size is tuned to."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import sparse

REAL = ("float32", "float32", "float64")
ANY = (*REAL, "bfloat16", "int32", "uint8")
_FEWEST, _MOST = 1 << 10, 1 << 21  # elements


class Problem(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[np.ndarray]
    note: str = ""

    def __str__(self) -> str:
        return " ".join([*(f"{a.dtype}[{','.join(map(str, a.shape))}]" for a in self.arguments), self.note]).strip()


class Dice:
    """The random choices of one problem, whose arrays have about `elements` elements."""

    def __init__(self, seed: int, number: int, most: int = _MOST) -> None:
        self.rng = np.random.default_rng((seed, number))
        self.elements = self.size(min(_FEWEST, most), most)

    def size(self, low: int, high: int) -> int:
        """Uniform in its logarithm."""
        return round(low * (max(low, high) / low) ** self.rng.random())

    def one_of(self, choices: Sequence[Any]) -> Any:
        return choices[self.rng.integers(len(choices))]

    def dims(self, rank: int) -> tuple[int, ...]:
        cuts = np.diff(np.sort(self.rng.random(rank - 1)), prepend=0, append=1)
        return tuple(max(2, round(self.elements**cut)) for cut in cuts)

    def array(self, dims: Sequence[int], dtype: str = "float32") -> np.ndarray:
        if "int" in dtype:
            return self.rng.integers(0, 120, dims).astype(dtype)
        imaginary = 1j * self.rng.standard_normal(dims) if "complex" in dtype else 0
        return (self.rng.standard_normal(dims) + imaginary).astype(jnp.dtype(dtype))

    def positions(self, count: int, below: int) -> np.ndarray:
        return self.rng.integers(0, below, count, np.int32)


def _along(function: Callable[..., Any], types: Sequence[str], dice: Dice) -> Problem:
    rank = dice.one_of((1, 2, 2, 3))
    axis = dice.one_of(range(rank))
    return Problem(partial(function, axis=axis), [dice.array(dice.dims(rank), dice.one_of(types))], f"axis {axis}")


def _each_element(function: Callable[..., Any], types: Sequence[str], dice: Dice) -> Problem:
    return Problem(function, [dice.array(dice.dims(2), dice.one_of(types))])


def _each_matrix(function: Callable[..., Any], largest: int, dice: Dice) -> Problem:
    """Of a batch of positive definite matrices."""
    order = dice.size(2, min(largest, math.isqrt(dice.elements)))
    root = dice.array((max(1, dice.elements // 8 // order**2), order, order), "float64")
    return Problem(function, [(root @ root.swapaxes(1, 2) + order * np.eye(order)).astype(dice.one_of(REAL))])


def _product(dice: Dice) -> Problem:
    formula = dice.one_of(("ik,kj->ij", "ik,jk->ij", "ki,kj->ij", "bik,bkj->bij"))
    letters = "bijk" if "b" in formula else "ijk"
    sizes = {letter: dice.size(2, round((dice.elements * 1024) ** (1 / len(letters)))) for letter in letters}
    dtype, operands = dice.one_of((*REAL, "bfloat16")), formula.split("->")[0].split(",")
    return Problem(partial(jnp.einsum, formula), [dice.array([sizes[c] for c in x], dtype) for x in operands], formula)


def _narrow_matvec(dice: Dice) -> Problem:
    columns, dtype = dice.size(3, 60), dice.one_of(REAL)
    arguments = dice.array((max(2, dice.elements // columns), columns), dtype), dice.array((columns,), dtype)
    return Problem(lambda a, x: jnp.tanh(a @ x) @ a, arguments)


def _convolution(dice: Dice) -> Problem:
    inputs, outputs, taps, stride = dice.size(1, 64), dice.size(1, 64), dice.one_of((1, 3, 5)), dice.one_of((1, 2))
    side = max(taps, math.isqrt(dice.elements // 4 // inputs))
    arguments = dice.array((2, inputs, side, side)), dice.array((outputs, inputs, taps, taps))
    return Problem(lambda x, w: lax.conv(x, w, (stride, stride), "SAME"), arguments, f"stride {stride}")


def _window(dice: Dice) -> Problem:
    window, dilation = (dice.size(1, 5), dice.size(1, 5)), (dice.size(1, 3), dice.size(1, 3))

    def pool(x: jax.Array) -> jax.Array:
        return lax.reduce_window(x, -np.inf, lax.max, window, (1, 1), ((2, 2), (2, 2)), dilation)

    return Problem(pool, [dice.array(dice.dims(2))], f"window {window}, base dilation {dilation}")


def _attention_gradient(dice: Dice) -> Problem:
    dims, causal = (1, dice.size(8, math.isqrt(dice.elements)), 2, dice.one_of((24, 64))), dice.one_of((False, True))
    gradient = jax.grad(lambda *qkv: jnp.sin(jax.nn.dot_product_attention(*qkv, is_causal=causal)).sum(), (0, 1, 2))
    return Problem(gradient, [dice.array(dims) for _ in range(3)], "causal" * causal)


def _permute(dice: Dice) -> Problem:
    rank = dice.one_of((2, 3, 4))
    order = dice.rng.permutation(rank).tolist()
    return Problem(lambda x: -x.transpose(order), [dice.array(dice.dims(rank), dice.one_of(ANY))], f"to {order}")


def _gather(dice: Dice) -> Problem:
    table = dice.array(dice.dims(2), dice.one_of(ANY))
    return Problem(lambda table, rows: table[rows], [table, dice.positions(len(table), len(table))])


def _scatter(dice: Dice) -> Problem:
    updates = dice.array(dice.dims(dice.one_of((1, 2))), dice.one_of(REAL))
    bins = dice.size(2, len(updates))
    function = partial(jax.ops.segment_sum, num_segments=bins)
    return Problem(function, [updates, dice.positions(len(updates), bins)], f"into {bins}")


def _top_k(dice: Dice) -> Problem:
    rows = dice.array(dice.dims(dice.one_of((1, 2))))
    k = dice.size(1, rows.shape[-1] // 2)
    return Problem(partial(lax.top_k, k=k), [rows], f"k {k}")


def _fftn(dice: Dice) -> Problem:
    dims = [1 << size.bit_length() - 1 if dice.rng.random() < 0.5 else size for size in dice.dims(dice.one_of((2, 3)))]
    return Problem(jnp.fft.fftn, [dice.array(dims, dice.one_of(("complex64", "complex128")))])


def _csr_product(dice: Dice) -> Problem:
    order = max(2, dice.elements // 32)
    offsets = np.cumsum([0, *dice.positions(order, 32)], dtype=np.int32)
    entries, dense = (dice.array(dims) for dims in ((offsets[-1],), dice.one_of(((order,), (order, 8)))))
    arguments = entries, dice.positions(len(entries), order), offsets, dense
    return Problem(lambda *x: sparse.BCSR(x[:3], shape=(order, order)) @ x[3], arguments)


def _recurrence(dice: Dice) -> Problem:
    width = dice.size(2, 128)
    steps = dice.array((dice.size(8, 200), dice.size(1, 32), width))

    def last_state(weights: jax.Array, steps: jax.Array) -> jax.Array:
        return lax.scan(lambda state, x: (jnp.tanh(state @ weights / width) + x, None), steps[0], steps)[0]

    return Problem(last_state, [dice.array((width, width)), steps])


def _smoothing(dice: Dice) -> Problem:
    """A scan along any axis, with an elementwise state."""
    rank = dice.one_of((2, 3, 3, 4))
    axis = dice.one_of(range(rank))

    def smooth(x: jax.Array) -> jax.Array:
        steps = jnp.moveaxis(x, axis, 0)
        return jnp.moveaxis(lax.scan(lambda mean, x: (0.9 * mean + jnp.abs(x),) * 2, steps[0], steps)[1], 0, axis)

    return Problem(smooth, [dice.array(dice.dims(rank), dice.one_of(REAL))], f"axis {axis}")


def _diffusion(dice: Dice) -> Problem:
    """A stencil along some axes, so that the others are independent."""
    rank, trips = dice.one_of((1, 2, 2, 3)), dice.size(3, 60)
    axes = sorted(set(dice.rng.integers(rank, size=2).tolist()))

    def step(_: jax.Array, u: jax.Array) -> jax.Array:
        return 0.5 * u + 0.1 * sum(jnp.roll(u, shift, axis) for axis in axes for shift in (-1, 1))

    field = dice.array(dice.dims(rank), dice.one_of(REAL))
    return Problem(lambda u: lax.fori_loop(0, trips, step, u), [field], f"axes {axes}, {trips} trips")


def _normalising(dice: Dice) -> Problem:
    """An iteration with a reduction along one axis, and with or without a test of convergence for each line."""
    axis, stops, trips = dice.one_of((0, 1)), dice.one_of((False, True)), dice.size(3, 30)

    def line(x: jax.Array) -> jax.Array:
        def going(state: tuple[jax.Array, jax.Array]) -> jax.Array:
            return (state[0] < trips) & (state[1].max() < 0.999 if stops else True)

        return lax.while_loop(going, lambda s: (s[0] + 1, (y := s[1] * jnp.exp(x / 8)) / jnp.sqrt(y @ y)), (0, x))[1]

    return Problem(jax.vmap(line, axis, axis), [dice.array(dice.dims(2))], f"axis {axis}, {trips} trips, stops {stops}")


def _row_updates(dice: Dice) -> Problem:
    """A table that is filled in place along any axis, each slice from the one before."""
    rank = dice.one_of((2, 3))
    axis = dice.one_of(range(rank))

    def step(k: jax.Array, table: jax.Array) -> jax.Array:
        before, own = (lax.dynamic_index_in_dim(table, at, axis) for at in (k - 1, k))
        return lax.dynamic_update_index_in_dim(table, jnp.maximum(before, own) + own, k, axis)

    table = dice.array(dice.dims(rank), dice.one_of((*REAL, "int32")))
    return Problem(lambda table: lax.fori_loop(1, table.shape[axis], step, table), [table], f"axis {axis}")


def _mapped(dice: Dice) -> Problem:
    name = dice.one_of(("softmax", "gram", "sort"))
    function = {"softmax": jax.nn.softmax, "gram": lambda x: (x.T @ x[:, :8]).sum(0), "sort": jnp.sort}[name]
    return Problem(partial(lax.map, function), [dice.array(dice.dims(3))], name)


FAMILIES: dict[str, Callable[[Dice], Problem]] = {
    "sum": partial(_along, jnp.sum, ANY),
    "argmin": partial(_along, jnp.argmin, ANY),
    "std": partial(_along, jnp.std, REAL),
    "log_softmax": partial(_along, jax.nn.log_softmax, REAL),
    "cumsum": partial(_along, jnp.cumsum, (*REAL, "int32")),
    "sort": partial(_along, jnp.sort, ANY),
    "median": partial(_along, jnp.median, REAL),
    "gradient": partial(_along, jnp.gradient, REAL),
    "rfft": partial(_along, jnp.fft.rfft, REAL),
    "silu": partial(_each_element, jax.nn.silu, (*REAL, "bfloat16")),
    "digamma": partial(_each_element, lambda x: jax.scipy.special.digamma(1 + x * x), REAL),
    "wrap": partial(_each_element, lambda x: jnp.pad(x, 2, "wrap"), ANY),
    "cholesky": partial(_each_matrix, jnp.linalg.cholesky, 400),
    "inverse": partial(_each_matrix, jnp.linalg.inv, 400),
    "eigvalsh": partial(_each_matrix, jnp.linalg.eigvalsh, 64),
    "singular_values": partial(_each_matrix, partial(jnp.linalg.svd, compute_uv=False), 64),
    "qr": partial(_each_matrix, jnp.linalg.qr, 96),
    "product": _product,
    "narrow_matvec": _narrow_matvec,
    "convolution": _convolution,
    "window": _window,
    "attention_gradient": _attention_gradient,
    "permute": _permute,
    "gather": _gather,
    "scatter": _scatter,
    "top_k": _top_k,
    "fftn": _fftn,
    "csr_product": _csr_product,
    "recurrence": _recurrence,
    "smoothing": _smoothing,
    "diffusion": _diffusion,
    "normalising": _normalising,
    "row_updates": _row_updates,
    "mapped": _mapped,
}
