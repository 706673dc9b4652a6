import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from fusion.jax_backend.partitioning import axes_of_dimensions
from fusion.jax_backend.replica_groups import parse_groups

MESH = np.arange(6).reshape(2, 3)


def test_a_tiling_is_traced_back_to_mesh_axes():
    assert axes_of_dimensions(None, 2, MESH) == [[], []]
    assert axes_of_dimensions(MESH.T, 2, MESH) == [[1], [0]]
    assert axes_of_dimensions(MESH.T.reshape(1, 6), 2, MESH) == [[], [1, 0]]
    assert axes_of_dimensions(MESH.T.reshape(3, 1, 2), 2, MESH) == [[1], []]
    assert axes_of_dimensions(np.arange(6).reshape(3, 2), 2, MESH) is None


def test_mesh_axes_become_lists_of_devices():
    assert parse_groups("mesh['a'=2,'b'=3] {'a'}").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert parse_groups("mesh['a'=2,'b'=3] {'b','a'}").tolist() == [[0, 3, 1, 4, 2, 5]]
    assert parse_groups("mesh['a'=8] {'a':(2)2}").tolist() == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert parse_groups("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'a'}").tolist() == [[0, 1], [2, 3]]
    assert parse_groups("mesh['a'=2,'b'=2], device_ids=(3,2,1,0) {'b'}").tolist() == [[3, 2], [1, 0]]


def test_every_device_runs_our_kernels(python):
    script = r"""
        import re, jax, jax.numpy as jnp, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        x = np.linspace(0, 1, 48, dtype=np.float32).reshape(8, 6)
        seen = []

        def manual(mesh):
            def body(x):
                def step(y, _):
                    y = jnp.sin(y) + jax.lax.psum(y * 2, "a") / 8 + jax.lax.axis_index("b")
                    return y, jax.lax.pmax(y.sum(), ("a", "b"))

                return jax.lax.scan(step, x, None, 2)

            return jax.shard_map(body, mesh=mesh, in_specs=P("a", "b"), out_specs=(P("a", "b"), P()))

        def automatic(mesh):
            def function(x):
                jax.debug.callback(seen.append, x.sum())
                return jnp.roll(jnp.tanh(x), 1, 0), jnp.linalg.eigvalsh(x.T @ x), x.sum(0)

            return function

        for make in (manual, automatic):
            results = []
            for platform in ("cpu", "fusion"):
                mesh = Mesh(np.reshape(jax.devices(platform), (2, 2)), ("a", "b"))
                placed = jax.device_put(x.copy(), NamedSharding(mesh, P("a", "b")))
                compiled = jax.jit(make(mesh), donate_argnums=0).lower(placed).compile()
                results.append(compiled(placed))
            assert "hlo_fusion" in compiled.as_text()
            assert not re.search(r" (sine|tanh|dot|reduce)\(", compiled.as_text())
            for expected, got in zip(*results, strict=True):
                np.testing.assert_allclose(got, expected, 1e-4, 1e-4)
                assert got.sharding.spec == expected.sharding.spec
        jax.effects_barrier()
        np.testing.assert_allclose(seen, [24, 24], 1e-5)

        mapped = jax.pmap(lambda row: row / jax.lax.psum(row, "i"), "i", devices=jax.devices("fusion"))
        np.testing.assert_allclose(mapped(x[:4]), x[:4] / x[:4].sum(0), 1e-5)
    """
    python(script, JAX_PLATFORMS="", JAX_NUM_CPU_DEVICES="4")


def test_loops_around_collectives_end_and_callbacks_may_call_jit(python):
    script = """
        import jax, jax.numpy as jnp, numpy as np

        mesh = jax.sharding.Mesh(np.array(jax.devices()), "d")
        rows, x = jax.NamedSharding(mesh, jax.P("d")), np.arange(8 * mesh.size, dtype="f")

        def step(carry):
            return carry[0] + 1, carry[1] - 0.5 * carry[1].mean()

        halve = jax.jit(lambda u: jax.lax.while_loop(lambda c: (c[0] < 3) & (c[1].max() > 1), step, (0, u)))
        steps, u = halve(jax.device_put(np.full_like(x, 1024), rows))
        assert (steps, np.asarray(u)[0]) == (3, 128)
        roll = jax.jit(lambda u: jax.lax.fori_loop(0, 3, lambda _, u: jnp.roll(u, 1), u))
        np.testing.assert_array_equal(roll(jax.device_put(x, rows)), np.roll(x, 3))

        grow = jax.jit(lambda v: jax.lax.while_loop(lambda v: v[0] < 1000, lambda v: v + 1000, v))
        grow(x[:8])
        call = lambda v: jax.pure_callback(lambda v: np.asarray(grow(np.asarray(v))), v, v)
        mapped = jax.shard_map(call, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False)
        np.testing.assert_array_equal(jax.jit(mapped)(x), x + 1000)
    """
    python(script, JAX_NUM_CPU_DEVICES=str(min(2 * os.cpu_count(), 32)))  # callbacks fill XLA's pool


def test_two_processes_train_as_one_does():
    example = Path(__file__).parents[3] / "examples" / "data_parallel.py"

    def losses(processes):
        command = [sys.executable, example, "--processes", str(processes), "--steps", "6", "--width", "16"]
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout.splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith("step")]

    two = losses(2)
    assert two[-1] < two[0]
    np.testing.assert_allclose(two, losses(1), 1e-4)
