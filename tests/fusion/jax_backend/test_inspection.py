import jax
import jax.numpy as jnp
import numpy as np
import pytest


def mlp(w1, w2, x):
    return jax.nn.gelu(x @ w1) @ w2


@pytest.mark.parametrize("width", [16, 512])
def test_the_analyses_see_inside_the_call(compiled, width):
    arguments = [np.ones(shape, np.float32) for shape in ((64, width), (width, 32), (256, 64))]
    ours, stock = compiled(mlp, *arguments)[0], jax.jit(mlp).lower(*arguments).compile()
    for figure in ("flops", "transcendentals"):
        assert ours.cost_analysis()[figure] == pytest.approx(stock.cost_analysis()[figure], rel=0.1)
    assert ours.cost_analysis()["bytes accessed"] >= sum(argument.nbytes for argument in arguments)
    assert ours.memory_analysis().temp_size_in_bytes >= 256 * width * 4


def test_a_loop_counts_for_each_trip(compiled):
    ours, _ = compiled(lambda x: jax.lax.fori_loop(0, 7, lambda _, v: v @ v, x), jnp.ones((32, 32)))
    assert ours.cost_analysis()["flops"] == 7 * 2 * 32**3


def test_only_our_devices_have_our_name(device):
    assert (repr(device), repr(jax.devices("cpu")[0])) == ("FusionDevice(id=0)", "CpuDevice(id=0)")


def test_layers_are_on_jaxs_timeline_and_in_one_table(python, tmp_path):
    script = """
        import glob, sys, jax, jax.numpy as jnp

        @jax.jit
        def model(x):
            for name in ("First", 'Se"cond'):
                with jax.named_scope(name):
                    x = jnp.tanh(x @ x)
            return x

        with jax.profiler.trace(sys.argv[1]):
            for _ in range(3):
                model(jnp.ones((96, 96)) + 1).block_until_ready()
        (path,) = glob.glob(sys.argv[1] + "/**/*.xplane.pb", recursive=True)
        lines = [line for plane in jax.profiler.ProfileData.from_file(path).planes for line in plane.lines]
        events = [event for line in lines if line.name == "hlo-fusion kernels" for event in line.events]
        print(*(event.name.partition(":")[0] for event in events if ":" in event.name and event.duration_ns > 0))
    """
    done = python(script, tmp_path, FUSION_PROFILE="1")
    assert done.stdout.split() == ["First", 'Se"cond'] * 3
    assert done.stderr.count("fusion: profile of") == 1
    (row,) = (line.split() for line in done.stderr.splitlines() if line.endswith("First"))
    assert (row[2], row[4], row[-2]) == ("3", "jit_model", "<string>:8")
