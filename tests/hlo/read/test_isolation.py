import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest

import fusion
from hlo.errors import FusionError
from hlo.read import isolation
from hlo.read.isolation import isolated

X = np.arange(5, dtype=np.float32)


def echo(text):
    return isolated(partial(str.encode, text), "x", 0).decode()


def test_no_source_makes_the_caller_fork(monkeypatch):
    monkeypatch.delattr(os, "fork")
    isolation._client.reset()
    double = jax.jit(lambda x: x * 2)
    polymorphic = jax.export.export(double)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))
    lowered = double.lower(X)
    texts = lowered.as_text(), lowered.as_text("hlo"), polymorphic.mlir_module()
    for source in (lowered, polymorphic, polymorphic.serialize(), *texts):
        np.testing.assert_array_equal(fusion.compile(source)(X)[0], X * 2)
    np.testing.assert_array_equal(jax.jit(polymorphic.call)(jax.device_put(X, jax.devices("fusion")[0])), X * 2)


def test_an_export_is_read_with_the_types_that_the_caller_registered():
    @jax.tree_util.register_pytree_node_class
    class Box(tuple):
        tree_flatten = lambda self: (tuple(self), None)  # noqa: E731
        tree_unflatten = classmethod(lambda cls, _, leaves: cls(leaves))

    jax.export.register_pytree_node_serialization(
        Box, serialized_name="Box", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: None
    )
    data = jax.export.export(jax.jit(lambda box: box[0] * 2))(Box([X])).serialize()
    np.testing.assert_array_equal(fusion.compile(data)(X)[0], X * 2)


def test_a_crash_or_a_hang_is_a_message_and_the_next_request_is_served(monkeypatch):
    with pytest.raises(FusionError, match="x: the module is malformed: the parser crashed"):
        isolated(os.abort, "x", 0)
    monkeypatch.setattr(isolation, "PARSE_SECONDS", 1)
    with pytest.raises(FusionError, match="x: reading it took more than 1 seconds"):
        isolated(partial(time.sleep, 60), "x", 0)
    assert echo("next") == "next"


def test_a_server_that_has_ended_is_replaced():
    echo("")
    os.kill(isolation._client.server.process, signal.SIGKILL)
    assert echo("again") == "again"


def test_an_interrupted_request_leaves_no_answer_behind(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    echo("")
    with pytest.raises(KeyboardInterrupt):
        isolated(partial(os.kill, os.getpid(), signal.SIGINT), "x", 0)
        time.sleep(60)
    assert echo("fresh") == "fresh"


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo, "abcdefgh")) == list("abcdefgh")


def test_an_interpreter_that_cannot_start_is_a_message(monkeypatch):
    isolation._client.reset()
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(FusionError, match="x: cannot start a process to parse it: No such file"):
        echo("")


def test_a_forked_program_gets_a_server_of_its_own():
    script = """
import functools, os
from hlo.read.isolation import isolated
echo = lambda text: isolated(functools.partial(str.encode, text), "x", 0).decode()
echo("")
text = "parent" if (child := os.fork()) else "child"
right = all(echo(text) == text for _ in range(10))
print(right, os.waitpid(child, 0)[1]) if child else os._exit(not right)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "True 0\n", done.stderr
