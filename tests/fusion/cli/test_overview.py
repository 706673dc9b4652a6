"""From a model to the user's layer and line."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mlir import ir

from hlo.provenance import Attribution, Rank, Source

LIBRARY: dict = {"jnp": jnp}
exec(compile("def dense(x, w):\n    return jnp.tanh(x @ w)", "/env/site-packages/layers.py", "exec"), LIBRARY)


def model(weights, x):
    for number, w in enumerate(weights):
        with jax.named_scope(f"Net/Dense_{number}"):
            x = LIBRARY["dense"](x, w)
    with jax.named_scope("Net/Recurrent"):
        return jax.lax.scan(lambda v, _: (jax.nn.relu(v @ weights[-1].T @ weights[-1]), None), x, length=5)[0].sum()


DENSE_LINE = model.__code__.co_firstlineno + 3
WEIGHTS = [np.ones(shape, np.float32) for shape in ((64, 64), (64, 64), (64, 32))]
LOWERED = jax.jit(jax.grad(model)).lower(WEIGHTS, np.ones((48, 64), np.float32))
SOURCES = {
    "stablehlo": lambda: LOWERED.as_text(debug_info=True),
    "hlo": lambda: LOWERED.compiler_ir("hlo").as_hlo_module().to_string(),
    "optimised": lambda: LOWERED.compile().as_text(),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_kernels_name_the_layer_and_the_users_own_line(command, kind):
    kernels = json.loads(command("explain", SOURCES[kind](), "--json")[1])["kernels"]
    assert sum(kernel["source"].startswith(__file__) for kernel in kernels) >= 0.9 * len(kernels)
    launches = [
        launch for kernel in kernels if kernel["flops"] > 1e5 or kernel["calls"] > 1 for launch in kernel["launches"]
    ]
    dense = {(each["layer"], each["backward"], each["source"]) for each in launches if "Dense_1" in each["layer"]}
    assert dense == {("Net/Dense_1", backward, f"{__file__}:{DENSE_LINE}") for backward in (False, True)}
    calls = {each["calls"] for each in launches if each["layer"] == "Net/Recurrent"}
    assert any(count % 5 == 0 for count in calls)  # once for each trip of each tile


def test_the_text_opens_with_the_costliest_kernels(command):
    lines = command("explain", SOURCES["stablehlo"](), "--top", 4)[1].splitlines()
    assert lines[2].split() == ["share", "predicted", "us", "calls", "kernel", "emitter", "line", "layer"]
    shares = [float(line.split("%")[0]) for line in lines[3:8]]
    assert shares[:4] == sorted(shares[:4], reverse=True) and sum(shares) == pytest.approx(100, abs=0.3)
    assert "test_overview.py:" in lines[3] and "Net/" in lines[3]
    assert not any(line.startswith("kernel ") for line in lines)
    assert "\nkernel " in command("explain", SOURCES["stablehlo"](), "--top", 4, "--all")[1]


@pytest.mark.parametrize(
    ("scope", "layer"),
    [
        ("jit(step)/transpose(jvp(Model))/Block_0/Dense_1", "Model/Block_0/Dense_1"),
        ("jit(f)/vmap(jvp(Net))/while/body/closed_call/checkpoint/Cell/jit(relu)", "Net/Cell"),
        ("jit(f)/transpose(jvp(Net))/Attention/jvp(Net)/Attention/bqd,bkd->bqk", "Net/Attention"),
        ("jit(step)/jit(main)/jvp()", ""),
    ],
)
def test_a_layer_is_its_scope_without_the_transformations(scope, layer):
    assert Source(scope=scope).layer == layer


def test_a_shared_kernel_names_what_its_layers_have_in_common():
    def of(*layers):
        return Attribution.of([Source("/a/m.py", 9 + n, Rank.USER, layer) for n, layer in enumerate(layers)])

    assert of("M/Block_0/key", "M/Block_1/query").layer == "M/Block_*/*"
    assert of("M/Block_0/Dense_0", "M/Dense_0")[::2] == ("M/**/Dense_0", ("/a/m.py:9", "/a/m.py:10"))
    assert of("M", "M").short_lines == "m.py:9,10"


def test_the_mlir_has_layers_and_lines_as_locations(command):
    text = command("emit", SOURCES["stablehlo"]())[1]
    assert 'loc("Net/Dense_0/tanh"' in text and f'loc("{__file__}":{DENSE_LINE}:0)' in text
    with ir.Context():
        assert ir.Module.parse(text).operation.verify()
    assert "loc(" not in command("emit", SOURCES["stablehlo"](), "--no-locations")[1]
