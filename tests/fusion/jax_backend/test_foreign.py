import ctypes
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from fusion import FusionError
from fusion.jax_backend import abi, parts
from fusion.jax_backend.report import FallbackWarning
from hlo.errors import UnsupportedError

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
Handler = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


def targets(hlo):
    """The custom calls that XLA makes. It must have no other work."""
    assert not re.search(r"[\]})] (fusion|copy|transpose|while|conditional)\(", hlo)
    return re.findall(r'custom_call_target="(\w+)"', hlo)


def test_lapack_in_a_scan_keeps_the_loop_and_the_transposes(same_as_stock):
    def function(a, z):
        def step(a, _):
            values = jnp.linalg.svd(a, compute_uv=False)
            q, r = jnp.linalg.qr(a)
            return q @ r + values[:, None] / 10, values

        return jax.lax.scan(step, a, None, 3), jnp.linalg.qr(z)

    rng = np.random.default_rng(0)
    a, z = rng.random((1, 14, 3), np.float32), (rng.random((3, 4)) + 1j * X).astype(np.complex64)
    assert targets(same_as_stock(function, a, z, tolerance=1e-4)) == ["hlo_fusion"]


def test_a_callback_in_an_untaken_branch_is_never_called(compiled):
    calls = []

    def complain(x):
        calls.append(x)
        raise ValueError("too large")

    def function(x, limit):
        def step(_, x):
            return jax.lax.cond(x.max() > limit, lambda: jax.pure_callback(complain, x, x), lambda: x + 1)

        return jax.lax.fori_loop(0, 5, step, x)

    run, (x, limit) = compiled(function, X, np.float32(100))
    assert targets(run.as_text()) == ["hlo_fusion"]
    np.testing.assert_allclose(run(x, limit), X + 5, 1e-6)
    assert not calls
    with pytest.raises(Exception, match="ValueError: too large"):
        run(x, np.float32(3.5)).block_until_ready()
    np.testing.assert_allclose(calls, [X + 2], 1e-6)
    np.testing.assert_allclose(run(x, limit), X + 5, 1e-6)


def test_ordered_effects_keep_their_order(compiled, capsys):
    seen = []

    def note(x):
        seen.append(x)
        return np.int32(len(seen))

    def function(x):
        def step(total, row):
            jax.debug.print("row {}", total, ordered=True)
            return total + io_callback(note, total, row, ordered=True), None

        jax.debug.print("start", ordered=True)
        return jax.lax.scan(step, jnp.int32(0), x)[0]

    run, args = compiled(function, X)
    assert run(*args) == 6
    jax.effects_barrier()
    assert capsys.readouterr().out.split("\n") == ["start", "row 0", "row 1", "row 3", ""]
    np.testing.assert_array_equal(seen, X)  # each is a copy, though the loop reuses its buffer
    assert targets(run.as_text()) == ["hlo_fusion"]


def test_callbacks_take_every_kind_of_array(same_as_stock):
    def function(*arrays):
        return jax.pure_callback(lambda *xs: [np.asarray(x).T for x in xs], [x.T for x in arrays], *arrays)

    same_as_stock(function, X, X + 1j, X > 0, X.astype(jnp.bfloat16), X[:0], X[0, 0])


def _pointers(part):
    return (ctypes.c_int64 * part.size).from_address(part.items) if part.size else []


def _decode(attributes):
    def text(address):
        span = abi.Span.from_address(address)
        return ctypes.string_at(span.data, span.size)

    decoded = {}
    for number, item in enumerate(_pointers(attributes)):
        kind = ctypes.c_int32.from_address(attributes.types + 4 * number).value
        name = text(ctypes.c_int64.from_address(attributes.names + 8 * number).value)
        if kind == abi.SCALAR:
            scalar = abi.Scalar.from_address(item)
            decoded[name] = scalar.dtype, ctypes.string_at(scalar.value, {1: 1, 5: 8, 12: 8}.get(scalar.dtype, 4))
        elif kind == abi.ARRAY:
            array = abi.Array.from_address(item)
            decoded[name] = array.dtype, ctypes.string_at(array.data, 4 * array.size)
        else:
            decoded[name] = text(item) if kind == abi.STRING else _decode(abi.Attributes.from_address(item))
    return list(decoded.items())


class UserTarget:
    """An FFI handler, as a user would write in C: it adds its position in memory to each element, in place."""

    def __init__(self, name, stages=("execute",), later=False):
        self.name, self.later, self.attributes = name, later, []
        self.handler = Handler(self.handle)
        jax.devices("cpu")
        jax.ffi.register_ffi_target(name, dict.fromkeys(stages, jax.ffi.pycapsule(self.handler)))

    def handle(self, address):
        frame = abi.Frame.from_address(address)
        if frame.extension:
            abi.Metadata.from_address(abi.Extension.from_address(frame.extension).metadata).version.numbers = 1 << 32
        elif frame.stage == abi.EXECUTE:
            self.attributes.append(_decode(frame.attributes))
            buffer = abi.Buffer.from_address(_pointers(frame.arguments)[0])
            if not self.later:
                self.work(buffer.data)
                return 0
            api, future = abi.Api.from_address(frame.api), abi.sized(abi.FutureArguments)
            Handler(api.future_create)(ctypes.addressof(future))
            frame.future, done, data = future.future, Handler(api.future_set_available), buffer.data
            threading.Timer(0.01, lambda: (self.work(data), done(ctypes.addressof(future)))).start()
        return 0

    def work(self, data):
        np.frombuffer((ctypes.c_float * X.size).from_address(data), np.float32)[:] += np.arange(X.size)

    def __call__(self, x):
        call = jax.ffi.ffi_call(
            self.name, x, input_layouts=[(1, 0)], output_layouts=(1, 0), input_output_aliases={0: 0}
        )
        numbers = {"rate": np.float32(0.5), "big": 1 << 40, "on": True, "sizes": np.array([3, 1], np.int32)}
        return call(x, mode="fast", nested={"z": 1.5, "a": np.uint32(2**32 - 1)}, **numbers)


@pytest.fixture(scope="module")
def user_targets():
    made = UserTarget("test_plain"), UserTarget("test_later", later=True)
    made += (UserTarget("test_stateful", ("instantiate", "execute")),)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))  # XLA never forgets a handler
    return made


def test_a_users_handler_sees_what_xla_would_pass(same_as_stock, user_targets):
    plain, later, _ = user_targets
    hlo = same_as_stock(lambda x: (jax.lax.fori_loop(0, 2, lambda _, y: later(plain(y)) * 2 + y, x), x), X)
    assert targets(hlo) == ["hlo_fusion"]
    assert len(plain.attributes) == 4 and all(each == plain.attributes[0] for each in plain.attributes)


def test_a_handler_with_state_stays_with_xla_and_is_no_fallback(same_as_stock, user_targets):
    stateful = user_targets[2]

    def function(x):
        scale = jnp.cos(x)
        return jax.lax.scan(lambda y, row: (stateful(y * scale) + row, y.sum()), x, x)

    hlo = same_as_stock(function, X)
    assert 'custom_call_target="test_stateful"' in hlo and not re.search(r"kind=kLoop.*(cos|multiply)", hlo)


@pytest.fixture
def no_tanh(monkeypatch):
    """A compiler with no emitter for tanh."""
    compile_module = parts.compile_module

    def refuse(computation):
        for instruction in computation.instructions:
            if instruction.opcode == "tanh":
                raise UnsupportedError("no emitter takes it", instruction)
            for inner in instruction.computations():
                refuse(inner)

    def picky(module, *args, **keywords):
        refuse(module.entry)
        return compile_module(module, *args, **keywords)

    monkeypatch.setattr(parts, "compile_module", picky)


def test_an_op_with_no_emitter_runs_on_xla_with_one_warning(same_as_stock, no_tanh, monkeypatch):
    def function(x):
        y = jax.lax.cond(x[0, 0] < 0, lambda: jnp.tanh(jnp.sin(x)) * 2, lambda: x)
        return jnp.tanh(y[0]) + jnp.arange(4), jnp.sin(y)

    monkeypatch.setenv("FUSION_FALLBACK", "warn")
    with pytest.warns(FallbackWarning, match="tanh") as caught:
        hlo = same_as_stock(function, X)
    assert len(caught) == 1
    assert " tanh(" in hlo and " sine(" not in hlo


def test_an_op_with_no_emitter_can_be_an_error(compiled, no_tanh):
    with pytest.raises(FusionError, match=r"tanh.*test_foreign\.py"):
        compiled(lambda x: jnp.tanh(x) + 2, X)
