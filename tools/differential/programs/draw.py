"""Random JAX programs, as trees of statements that print as Python.

Every statement maps the state to a state of the same shapes, so any of them can be nested or deleted: `x` and `y` are
float matrices, and `n` is an integer that is the same on all devices. The weights `w` and the integers `k`, one for
each row, are only read. Control flow depends on integers alone, so rounding never changes the path taken.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

_PLAIN = (
    "x = jnp.tanh(x + y)",
    "y = 0.5 * y + jnp.sin(x)",
    "x, y = y, x",
    "y = x",
    "x = jnp.ones_like(x) / 2",
    "x = x + (n % 3).astype(x.dtype) / 4",
    "x = jnp.tanh(x @ w)",
    "y = (y @ w.T + x) / 2",
    "x = jax.nn.softmax(x @ y.T / x.shape[1]) @ y",
    "x = jax.nn.softmax(x + w[0])",
    "x = x - x.mean(0) / 2",
    "y = y / (1 + jnp.sqrt(1 + (x * x).sum()))",
    "x = x + jax.nn.logsumexp(y) / 8",
    "x = jnp.roll(x, 1, 0)",
    "y = jnp.roll(y, n, 1)",
    "x = x[::-1]",
    "y = y.T.reshape(y.shape)",
    "x = jnp.cumsum(x, 0) / len(x)",
    "y = jnp.cumsum(y, 1) / y.shape[1]",
    "x = x.at[n % len(x)].set(y[0])",
    "y = y.at[k % len(y)].add(x / len(y))",
    "x = x[k % len(x)]",
    "x = jnp.where(k[:, None] % 2 == 0, x, y)",
    "x = jnp.concatenate([y[:, :1], x[:, 1:]], 1)",
    # Only the middle tap may have a NaN, since XLA skips the padding on some shapes.
    "x = lax.conv_general_dilated(x[None], jnp.stack([u := jnp.nan_to_num(w), w.T, u]) / 3, (1,), 'SAME', None, None,"
    " CONVOLVED)[0]",
    "x = jnp.linalg.solve(jnp.eye(len(w)) + w @ w.T, x.T).T",
    "y = y / jnp.linalg.eigvalsh(jnp.eye(len(w)) + jnp.nan_to_num(w @ w.T))[-1]",
    "x, y = lax.optimization_barrier((x, y))",
    "n = (3 * n + 1) % 101",
    "n = (n + TOTAL((k + n) % 5).astype(n.dtype)) % 101",
)
_WITHOUT_DERIVATIVE = (
    "x = jnp.sort(x, 0)",
    "y = jnp.maximum(y, x.max(1, keepdims=True) - 1)",
    "x = x + jax.random.uniform(jax.random.key(n), x.shape, 'float32') / 4",
    "x = jax.pure_callback(np.cos, LIKE(x), x, vmap_method='sequential')",
    "y = jax.pure_callback(calls_jit, LIKE(y), y, vmap_method='sequential')",
)
_EFFECTS = ("jax.debug.callback(note, n)", "n = io_callback(note, LIKE(n), n)")
_ORDERED_EFFECTS = ("n = io_callback(note_in_order, LIKE(n), n, ordered=True)",)
_AUTOMATIC = (
    "x = lax.with_sharding_constraint(x, placed('a'))",
    "y = lax.with_sharding_constraint(y, placed(None, 'b'))",
    "x = lax.with_sharding_constraint(x, placed())",
)
_COLLECTIVES = (
    "x = lax.pmean(x, 'a') + y / 2",
    "y = y - lax.psum(x.mean(), ('a', 'b')) / 8",
    "x, y = lax.pmean((x, y), 'a')",
    "x = lax.ppermute(x, 'a', [(d, (d + 1) % lax.axis_size('a')) for d in range(lax.axis_size('a'))])",
    "y = lax.all_gather(y, 'a')[n % lax.axis_size('a')]",
    "x = lax.psum_scatter(jnp.tile(x, (lax.axis_size('a'), 1)), 'a', tiled=True) / 4",
    "y = lax.all_to_all(jnp.stack([y] * lax.axis_size('a')), 'a', 0, 0).mean(0)",
    "x = x + lax.axis_index('a').astype(x.dtype) / 4",
    "n = lax.pmax(n + k.max(), ('a', 'b')) % 101",
)
# On the long vector `v`. No sum cancels, so each element of the result can be judged by its own size.
_LONG = (
    "jnp.cumsum(v)",
    "lax.cumsum(v, reverse=True)",
    "jnp.cumsum(v.reshape(-1, 4), 0)",
    "v.sum()",
    "v.reshape(-1, 4).mean(0)",
    "v @ jnp.ones_like(v)",
    "jnp.ones_like(v[::4]) @ v.reshape(-1, 4)",
    "lax.reduce_window(v, 0.0, lax.add, (len(v) // 2,), (len(v) // 4,), 'VALID')",
    "jnp.convolve(v, jnp.ones_like(v[2:]), 'valid')",
    "jax.nn.softmax(jnp.ones((4, 8)) @ jnp.ones((8, len(v) // 4))) @ v.reshape(-1, 4)",
)

_STATE = "x, y, n"


@dataclass(frozen=True)
class Context:
    """What a statement may use where it stands."""

    devices: int
    manual: bool = False
    differentiated: bool = False
    effects: bool = True
    batched: bool = False
    depth: int = 0


@dataclass(frozen=True)
class Statement:
    """`text` calls its blocks, which are functions of the state, by the names `{0}`, `{1}` and so on."""

    text: str
    blocks: tuple[tuple[Statement, ...], ...] = ()


@dataclass(frozen=True)
class Program:
    seed: int
    mesh: tuple[int, int]  # the sizes of the axes `a` and `b`
    spec: tuple[str | None, ...]  # of `x` and `y`
    shape: tuple[int, int]
    donated: tuple[int, ...]
    nan_weight: bool
    long: tuple[str, int, float, bool] | None  # the expression, the length, the scale, and whether all are equal
    body: tuple[Statement, ...]

    @property
    def devices(self) -> int:
        return self.mesh[0] * self.mesh[1]

    def source(self) -> str:
        """The text of `main`."""
        lines = [*_lines(self.body, 1, "f"), f"    return {_STATE}{', ' + self.long[0] if self.long else ''}"]
        return "\n".join([f"def main({_STATE}, w, k, v):", *lines])


def _lines(block: tuple[Statement, ...], depth: int, prefix: str) -> Iterator[str]:
    indent = "    " * depth
    for number, statement in enumerate(block):
        names = [f"{prefix}{number}{'abc'[place]}" for place in range(len(statement.blocks))]
        for name, inner in zip(names, statement.blocks, strict=True):
            yield f"{indent}def {name}({_STATE}, w=w, k=k):"
            yield from _lines(inner, depth + 1, name)
            yield f"{indent}    return {_STATE}"
        yield indent + statement.text.format(*names)


def draw_program(seed: int) -> Program:
    """Odd seeds have several devices."""
    rng = random.Random(seed)
    mesh = rng.choice(((2, 1), (2, 1), (3, 1), (4, 1), (2, 2))) if seed % 2 else (1, 1)
    context = Context(mesh[0] * mesh[1])
    whole = context.devices > 1 and rng.random() < 0.5
    body = (_mapped(rng, context),) if whole else _block(rng, context)
    rows, columns = mesh[0] * mesh[1] * rng.choice((1, 2, 5, 16)), mesh[1] * rng.choice((2, 3, 8, 17, 40))
    long = rng.choice(_LONG), 4 * rng.randrange(1000, 100_000), rng.choice((0.1, 1e-25, 1e30)), rng.random() < 0.5
    return Program(
        seed,
        mesh,
        rng.choice((("a",), ("a",), ("a", "b"), (None, "b"), ())),
        (rows, columns),
        rng.choice(((), (), (0,), (1,), (0, 1, 2))),
        rng.random() < 0.1,
        long if rng.random() < 0.12 else None,
        body,
    )


def _block(rng: random.Random, context: Context) -> tuple[Statement, ...]:
    return tuple(_statement(rng, context) for _ in range(rng.randint(1, 3 if context.depth else 4)))


def _statement(rng: random.Random, context: Context) -> Statement:
    if rng.random() < (0.55, 0.35, 0.15, 0)[min(context.depth, 3)]:
        return _compound(rng, replace(context, depth=context.depth + 1))
    tables: list[tuple[str, ...]] = [_PLAIN] * 5
    if context.devices > 1:
        tables += [_COLLECTIVES] * 4 if context.manual else [_AUTOMATIC]
    if not context.differentiated:
        tables.append(_WITHOUT_DERIVATIVE)
    if context.effects:
        tables.append(_EFFECTS + _ORDERED_EFFECTS * (context.devices == 1))
    total = "(lambda terms: lax.psum(terms.sum(), ('a', 'b')))" if context.manual else "jnp.sum"
    return Statement(rng.choice(rng.choice(tables)).replace("TOTAL", total))


def _compound(rng: random.Random, context: Context) -> Statement:
    def holding(text: str, count: int = 1, **changes: bool) -> Statement:
        return Statement(text, tuple(_block(rng, replace(context, **changes)) for _ in range(count)))

    trips, state = rng.choice((0, 1, 2, 3, 3, 4)), f"({_STATE})"
    kinds = ["for", "for", "scan", "cond", "switch", "jit", "remat", "grad"]
    kinds += ["while", "while", "until", "dynamic"] * (not context.differentiated)
    kinds += ["vmap"] * (not context.batched)
    kinds += ["shard_map"] * 2 * (context.devices > 1 and not context.manual and not context.batched)
    match rng.choice(kinds):
        case "for":
            step = rng.choice(("*s", "s[0], s[1], s[2] + i"))
            return holding(f"{_STATE} = lax.fori_loop(0, {trips}, lambda i, s: {{0}}({step}), {state})")
        case "dynamic":
            return holding(f"{_STATE} = lax.fori_loop(0, n % 4, lambda i, s: {{0}}(*s), {state})")
        case "while" | "until" as kind:
            test = f"(s[0] < {trips})" + (" & (s[3] % 5 != 0)" if kind == "until" else "")
            loop = f"lax.while_loop(lambda s: {test}, lambda s: (s[0] + 1, *{{0}}(*s[1:])), (n * 0, {_STATE}))"
            return holding(
                f"trips, {_STATE} = {loop.replace('n * 0', rng.choice(('n * 0', 'np.int32(0)')))}; n += trips"
            )
        case "scan":
            scan = (
                f"lax.scan(lambda s, _: ({{0}}(*s), s[0]), {state}, length={trips + 1}, reverse={rng.random() < 0.3})"
            )
            return holding(f"{state}, seen = {scan}; y = y + seen.mean(0) / 2")
        case "cond":
            return holding(f"{_STATE} = lax.cond(n % 2 == 0, {{0}}, {{1}}, {_STATE})", 2)
        case "switch":
            return holding(f"{_STATE} = lax.switch(n % 3, [{{0}}, {{1}}, {{2}}], {_STATE})", 3)
        case "jit":
            return holding(f"{_STATE} = (call := jax.jit({{0}}))(*call{state})")
        case "remat":
            return holding(f"{_STATE} = jax.checkpoint({{0}}){state}", effects=False)
        case "grad":
            loss = "lambda x, y: sum(jnp.sin(each).sum() for each in {0}(x, y, n)[:2])"
            return holding(f"x, y = map(jnp.tanh, jax.grad({loss}, (0, 1))(x, y))", differentiated=True, effects=False)
        case "vmap":
            mapped = "jax.vmap({0})(jnp.stack([x, y]), jnp.stack([y, x]), jnp.stack([n, n + 1]))"
            return holding(f"x, y, n = {mapped}; x, y, n = x[0], y[1], n[1]", effects=False, batched=True)
    return _mapped(rng, context)


def _mapped(rng: random.Random, context: Context) -> Statement:
    inside = _block(rng, replace(context, manual=True))
    return Statement(f"{_STATE} = by_rows({{0}})({_STATE}, w, k)", (inside,))


def simpler(program: Program) -> Iterator[Program]:
    """The programs that lack one thing of this one's."""
    for name, plain in (("long", None), ("donated", ()), ("nan_weight", False)):
        if getattr(program, name):
            yield replace(program, **{name: plain})  # type: ignore[arg-type]
    yield from (replace(program, body=body) for body in _shorter(program.body))


def _shorter(block: tuple[Statement, ...]) -> Iterator[tuple[Statement, ...]]:
    for number, statement in enumerate(block):
        before, after = block[:number], block[number + 1 :]
        yield (*before, *after)
        for place, inner in enumerate(statement.blocks):
            yield (*before, *inner, *after)
            for shorter in _shorter(inner):
                blocks = (*statement.blocks[:place], shorter, *statement.blocks[place + 1 :])
                yield (*before, Statement(statement.text, blocks), *after)
