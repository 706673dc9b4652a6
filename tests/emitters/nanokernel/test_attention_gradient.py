"""The backward pass of attention, and the skipping of masked keys in both passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusion import Options
from fusion.planning import attention_gradient
from fusion.testing.promises import broken_promise
from fusion.testing.stores import record_stores
from tests.emitters.nanokernel.cases import BF16, F64, Case, config_for, nanokernel_plans, planned, run
from tests.emitters.nanokernel.test_attention import attend, normal


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(attention_gradient, "_LEAST_BYTES", 0)
    monkeypatch.setattr(attention_gradient, "_LEAST_NARROW_BYTES", 0)


def with_gradients(function):
    def both(q, k, v, *rest):
        result, back = jax.vjp(lambda *qkv: function(*qkv, *rest), q, k, v)
        return result, *back(result)

    return both


def compiled(function, arguments, config=None):
    """The attention ops with whether each skips keys, and a check of the results against XLA's on any arguments."""
    plan = planned([Case(with_gradients(function), arguments)], config or config_for())
    heroes = [each.hero for each in nanokernel_plans(plan) if each.hero.opcode.startswith("attention")]

    def check(arguments, tolerance=1e-4):
        with jax.enable_x64():
            expected = jax.jit(with_gradients(function))(*arguments)
        for got, want in zip(run(plan, [Case(None, arguments)]), expected, strict=True):
            want = np.asarray(want, F64)
            np.testing.assert_allclose(
                got.astype(F64), want, 0, tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
            )

    return {op.opcode: bool(op.attributes.get("bounds") or op.attributes.get("least_maximum")) for op in heroes}, check


def causal(scores):
    return jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf)


def grouped(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def capped_and_added(q, k, v):
    return attend(q, k, v, lambda s: 5 * jnp.tanh(s / 5) + jnp.where(jnp.tri(*s.shape[-2:], 7, dtype=bool), 0, -1e9))


def biased(q, k, v, bias):
    return attend(q, k, v, lambda scores: scores + bias)


@pytest.mark.parametrize(
    ("function", "arguments", "skips", "wide"),
    [
        (grouped, normal((1, 320, 4, 16), (1, 320, 2, 16), (1, 320, 2, 16)), True, True),
        (capped_and_added, normal((131, 13), (277, 13), (277, 70)), True, False),
        (biased, normal((67, 130, 3), (67, 129, 3), (67, 129, 2), (130, 129), dtype=F64), False, None),
    ],
)
def test_gradients(function, arguments, skips, wide):
    heroes, check = compiled(function, arguments, config_for(wide))
    assert heroes == {"attention": skips, "attention_gradient": skips}
    check(arguments)


def test_bf16():
    arguments = normal(*[(1, 128, 2, 16)] * 3, dtype=BF16)
    heroes, check = compiled(jax.nn.dot_product_attention, arguments)
    assert "attention_gradient" in heroes
    check(arguments, 3e-2)


@pytest.mark.parametrize("fill", [-np.inf, -1e30])
def test_hidden_keys_are_skipped_only_if_they_add_nothing(fill):
    def masked(q, k, v, mask):
        return attend(q, k, v, lambda scores: jnp.where(mask, scores, fill))

    clean = (*normal((128, 8), (400, 8), (400, 8)), np.tri(128, 400, dtype=bool))
    heroes, check = compiled(masked, clean)
    assert heroes == {"attention": True, "attention_gradient": True}
    check(clean)
    for number, at, value in [(2, (399, 1), np.nan), (1, (399, 1), np.inf), (0, (3, 1), np.nan), (3, 5, False)]:
        arguments = [each.copy() for each in clean]
        arguments[number][at] = value
        check(arguments)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_hidden_value_reaches_visible_keys_through_the_sums_of_the_backward_pass(value):
    q, k, v = normal((1, 300, 1, 8), (1, 300, 1, 8), (1, 300, 1, 8))
    v[0, -1, 0, 0] = value

    def gradient(q, k, v):
        return jax.grad(lambda *qkv: grouped(*qkv).sum(), (0, 1))(q, k, v)

    plan = planned([Case(gradient, (q, k, v))], config_for())
    assert any(each.hero.attributes.get("bounds") for each in nanokernel_plans(plan))
    for got, expected in zip(run(plan, [Case(None, (q, k, v))]), jax.jit(gradient)(q, k, v), strict=True):
        np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))


def test_dropout_leaves_separate_kernels():
    def dropped(q, k, v, keep):
        return jnp.where(keep, jax.nn.softmax(q @ k.T) * 2, 0) @ v

    arguments = (*normal(*[(128, 8)] * 3), np.tri(128, dtype=bool))
    heroes, check = compiled(dropped, arguments)
    assert not heroes
    check(arguments)


def test_temporary_memory_grows_no_faster_than_the_length():
    def arena_bytes(length):
        function = with_gradients(lambda q, k, v: attend(q, k, v, causal))
        return planned([Case(function, normal(*[(2, length, 64)] * 3))], config_for()).program.arena_bytes

    assert arena_bytes(8192) <= 8.5 * arena_bytes(1024)


def test_the_kernel_does_what_its_schedule_says():
    function = with_gradients(lambda q, k, v: attend(q, k, v, causal))
    plans = nanokernel_plans(planned([Case(function, normal((130, 5), (260, 5), (260, 19)))], config_for()))
    (found,) = (each for each in plans if each.hero.opcode == "attention_gradient")
    assert broken_promise(found, record_stores(found, Options.resolve(threads=2))) is None
