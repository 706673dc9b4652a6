import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import fusion
from hlo.errors import FusionError
from hlo.read import isolation


def test_a_child_that_inherits_a_held_lock_is_replaced(monkeypatch):
    lock, fork, children = threading.Lock(), os.fork, []

    def fork_with_the_lock_held_once():
        if children:
            return fork()
        lock.acquire()
        if child := fork():
            children.append(child)
            lock.release()
        return child

    monkeypatch.setattr(os, "fork", fork_with_the_lock_held_once)
    monkeypatch.setattr(isolation, "_SILENT_SECONDS", (0.1,))
    assert isolation.isolated(lambda: lock.acquire() and b"read", "x", 0) == b"read"
    with pytest.raises(ChildProcessError):
        os.waitpid(children[0], os.WNOHANG)


def test_a_child_that_never_ends_is_killed_even_if_it_ignores_its_alarm(monkeypatch):
    def hang():
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        threading.Event().wait()

    monkeypatch.setattr(isolation, "PARSE_SECONDS", 1)
    with pytest.raises(FusionError, match="x: reading it took more than 1 seconds"):
        isolation.isolated(hang, "x", 0)


def test_what_jax_made_is_read_without_a_fork(monkeypatch):
    monkeypatch.delattr(os, "fork")
    double, x = jax.jit(lambda x: x * 2), np.arange(5, dtype=np.float32)
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    polymorphic = jax.export.export(double)(any_length)
    for source in (double.lower(x), jax.export.export(double)(x), polymorphic):
        np.testing.assert_array_equal(fusion.compile(source)(x)[0], x * 2)
    for function in (double, jax.jit(polymorphic.call)):
        np.testing.assert_array_equal(function(jax.device_put(x, jax.devices("fusion")[0])), x * 2)


def test_threads_take_turns_to_fork(monkeypatch):
    forking, fork, overlaps = threading.Lock(), os.fork, []

    def slow_fork():
        overlaps.append(forking.locked())
        with forking:
            threading.Event().wait(0.02)
            return fork()

    monkeypatch.setattr(os, "fork", slow_fork)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: isolation.isolated(lambda: b"read", "file", 0), range(4))) == {b"read"}
    assert not any(overlaps)
