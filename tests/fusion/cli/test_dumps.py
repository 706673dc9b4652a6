"""What a dump of a real model holds besides kernels."""

import json

import numpy as np
import pytest

import fusion

HEAD = """HloModule m, num_partitions=2
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
square { p = f32[8] parameter(0)  ROOT m = f32[8] multiply(p, p) }
"""
PEERS = "channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true"
OPAQUE = {
    "all-reduce": (f"y = f32[8] all-reduce(x), {PEERS}, to_apply=add", "other devices"),
    "all-gather": (
        f"""s = (f32[8], f32[16]) all-gather-start(x), dimensions={{0}}, {PEERS}
        d = f32[16] all-gather-done(s)
        y = f32[8] slice(d), slice={{[8:16]}}""",
        "other devices",
    ),
    "collective-permute": (
        """s = (f32[8], f32[8], u32[], u32[]) collective-permute-start(x), source_target_pairs={{0,1},{1,0}}
        y = f32[8] collective-permute-done(s)""",
        "other devices",
    ),
    "reduce-scatter": (
        f"""s = ((f32[8]), f32[4]) reduce-scatter-start(x), dimensions={{0}}, {PEERS}, to_apply=add
        d = f32[4] reduce-scatter-done(s)
        y = f32[8] concatenate(d, d), dimensions={{0}}""",
        "other devices",
    ),
    "all-to-all": (
        """t = (f32[8], f32[8]) all-to-all(x, x), replica_groups={{0,1}}
        y = f32[8] get-tuple-element(t), index=1""",
        "other devices",
    ),
    "partition-id": (
        """i = u32[] partition-id()
        c = f32[] convert(i)
        b = f32[8] broadcast(c), dimensions={}
        y = f32[8] add(x, b)""",
        "other devices",
    ),
    "send": (
        """k = token[] after-all()
        s = (f32[8], u32[], token[]) send(x, k), channel_id=1
        e = token[] send-done(s), channel_id=1
        r = (f32[8], u32[], token[]) recv(e), channel_id=2
        d = (f32[8], token[]) recv-done(r), channel_id=2
        y = f32[8] get-tuple-element(d), index=0""",
        "another device",
    ),
    "stablehlo.set_dimension_size": (
        """n = s32[] parameter(1)
        d = f32[<=8] set-dimension-size(x, n), dimensions={0}
        z = f32[] constant(0)
        r = f32[] reduce(d, z), dimensions={0}, to_apply=add
        y = f32[8] broadcast(r), dimensions={}""",
        "only known at run time",
    ),
    "__cudnn$convForward": ('y = f32[8] custom-call(x), custom_call_target="__cudnn$convForward"', "for a GPU"),
    "mine": ('y = f32[8] custom-call(x), custom_call_target="mine"', "can only run under JAX"),
}


def around(middle):
    return f"""{HEAD}ENTRY main {{
      p = f32[8] parameter(0)
      x = f32[8] fusion(p), kind=kLoop, calls=square
      {middle}
      ROOT after = f32[8] tanh(y)
    }}"""


@pytest.mark.parametrize("target", OPAQUE)
def test_an_op_that_cannot_run_is_opaque_and_is_refused_by_name(command, target):
    middle, reason = OPAQUE[target]
    report = json.loads(command("explain", around(middle), "--json")[1])
    assert target in report["foreign_calls"] and report["kernels"][0]["name"] == "x" and len(report["kernels"]) > 1
    status, message = command("run", around(middle))
    assert status == 2 and f"{target} cannot run here" in message and reason in message


def test_a_kernel_beside_a_collective_is_emitted_and_run(command):
    source = around(OPAQUE["all-reduce"][0])
    assert "not compiled: all-reduce: it needs" in command("explain", source)[1]
    assert "func.func" in command("emit", source)[1]
    assert "check passed" in command("run", source, "--kernel", "x", "--check")[1]


def test_a_collective_in_stablehlo_is_opaque(command):
    source = """module attributes {mhlo.num_replicas = 2 : i32} { func.func @main(%x: tensor<4xf32>) -> tensor<8xf32> {
      %0 = "stablehlo.all_gather"(%x) {all_gather_dim = 0, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}
        : (tensor<4xf32>) -> tensor<8xf32>
      %1 = stablehlo.negate %0 : tensor<8xf32>
      return %1 : tensor<8xf32> } }"""
    assert "1 kernel" in command("explain", source)[1]
    assert "all_gather cannot run here: it needs the program's other devices" in command("run", source)[1]


@pytest.mark.parametrize(
    "pair",
    [
        "s = ((f32[8]), f32[8]) fusion-start(x), kind=kLoop, calls=square\n y = f32[8] fusion-done(s)",
        """s = ((f32[8]), f32[8], s32[]) call-start(x), async_execution_thread="other", to_apply=square
        u = ((f32[8]), f32[8], s32[]) call-update(s)
        y = f32[8] call-done(u)""",
        "m = f32[8] multiply(x, x)\n s = (f32[8]{0:S(1)}, f32[8], u32[]) copy-start(m)\n y = f32[8] copy-done(s)",
    ],
    ids=["fusion", "call", "copy"],
)
def test_an_asynchronous_pair_runs_the_op_that_it_wraps(pair):
    x = np.linspace(-1, 1, 8, dtype=np.float32)
    np.testing.assert_allclose(fusion.compile(around(pair))(x)[0], np.tanh(x**4), 1e-6)


def test_an_argument_with_a_bound_is_explained_at_its_bound(command):
    source = "x = f32[<=8] parameter(0)\nROOT y = f32[<=8] negate(x)"
    assert "x f32[8]" in command("explain", source)[1]
    assert command("run", source)[0] == 2


@pytest.mark.parametrize("between", ["// -----\n", ""])
def test_a_file_of_several_modules_lists_them(command, between):
    module = "HloModule {0}\nENTRY e {{ x = f32[4] parameter(0)\n ROOT y = f32[4] {0}(x) }}\n"
    source = module.format("negate") + between + module.format("abs")
    status, listing = command("explain", source)
    assert status == 0 and "1 negate (line 1)" in listing and "2 abs" in listing
    assert command("run", source)[0] == command("explain", source, "--module", "other")[0] == 2
    for wanted in ("abs", 2):
        (kernel,) = json.loads(command("explain", source, "--module", wanted, "--json")[1])["kernels"]
        assert (kernel["hero"]["opcode"], kernel["source"]) == ("abs", f"input:{source.count(chr(10))}")


def test_a_fusion_that_only_changes_a_layout_keeps_its_kernel(command):
    source = """HloModule m
    f { p = f32[6,4]{1,0} parameter(0)  ROOT c = f32[6,4]{0,1} copy(p) }
    g { p = f32[6,4]{0,1} parameter(0)  n = f32[6,4]{0,1} negate(p)  ROOT b = f32[4,6]{1,0} bitcast(n) }
    ENTRY main {
      x = f32[6,4]{1,0} parameter(0)
      relayout = f32[6,4]{0,1} fusion(x), kind=kLoop, calls=f
      ROOT negated = f32[4,6]{1,0} fusion(relayout), kind=kLoop, calls=g
    }"""
    executable, x = fusion.compile(source), np.arange(24, dtype=np.float32).reshape(6, 4)
    assert [kernel.name for kernel in executable.kernels] == ["relayout", "negated"]
    np.testing.assert_array_equal(executable(x)[0], -x.T)
