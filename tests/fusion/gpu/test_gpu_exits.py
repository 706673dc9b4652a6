import json
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from emitters.gpu.target import gpu_of
from fusion.cli import main
from fusion.gpu.exits import generate
from fusion.gpu.resources import assemble, find_ptxas, occupancy
from indexing.work import WorkDimensions
from tools.gpu_emulator.running import ARCHES, plan_for


def shaped(*dims, dtype=np.float32):
    return jax.ShapeDtypeStruct(dims, dtype)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A module with a kernel of most emitters."""

    def function(x, narrow, i):
        product = jnp.dot(narrow, narrow.T, preferred_element_type=np.float32)
        return jnp.tanh(x), jax.nn.softmax(x * 2), x.T, x[1:].sum(0), narrow.at[i].max(1), product

    path = tmp_path_factory.mktemp("gpu") / "module.mlir"
    arguments = shaped(64, 256), shaped(64, 64, dtype=jnp.bfloat16), shaped(9, dtype=np.int32)
    path.write_text(jax.jit(function).lower(*arguments).as_text())
    return path


def emit(source, target, stage):
    output = source.with_suffix("." + stage)
    flags = ["--target", target, "--arch", ARCHES[target], "--stage", stage]
    assert main(["emit", str(source), *flags, "-o", str(output)]) == 0
    return output


def test_ptx_has_vector_accesses_shuffles_asynchronous_copies_and_tensor_cores(source):
    ptx = emit(source, "cuda", "ptx").read_text()
    for word in (".maxntid 256", "ld.global.nc.v4", "st.global.v4", "shfl.sync.bfly", "cp.async", "mma.sync", "atom."):
        assert word in ptx
    assert ".extern .func" not in ptx and not re.search(r"\b(add|mul)\.f32", ptx)  # ptxas would contract those
    if not (ptxas := find_ptxas()):
        pytest.skip("there is no ptxas: the cuda extra has one")
    used = assemble(ptx.encode(), "sm_80", ptxas)
    assert len(used) == ptx.count(".entry") and not any(spilled for _, spilled in used.values())


def test_amdgcn_has_launch_bounds_and_needs_no_library(source):
    code = emit(source, "rocm", "amdgcn").read_text()
    assert ".max_flat_workgroup_size: 256" in code and "ds_bpermute" in code and "__ocml" not in code


def test_spirv_is_valid(source, tmp_path):
    if not shutil.which("spirv-val"):
        pytest.skip("there is no spirv-val: Debian's spirv-tools has one")
    (empty := tmp_path / "empty.mlir").write_text(jax.jit(lambda x: x).lower(shaped(3)).as_text())
    for each in (source, empty):
        subprocess.run(["spirv-val", "--target-env", "vulkan1.2", emit(each, "vulkan", "spirv")], check=True)


def test_a_kernel_that_shuffles_numbers_its_threads_by_subgroup_and_lane():
    def built_ins(function):
        words = np.frombuffer(generate(plan_for(jax.jit(function).lower(shaped(9, 64)), "vulkan")).code, "<u4")
        return {int(words[n + 3]) for n in np.flatnonzero(words == (4 << 16 | 71)) if words[n + 2] == 11}  # OpDecorate

    group, local_invocation, subgroup_size, subgroup, lane = 26, 27, 36, 40, 41
    assert built_ins(lambda x: x.sum(1)) - {group} == {subgroup_size, subgroup, lane}
    assert built_ins(jnp.negative) - {group} == {local_invocation}


def test_prototypes_make_promises_and_leave_out_unused_arguments():
    text = """
    ENTRY main {
      a = f32[64] parameter(0)
      b = f32[64] parameter(1)
      f = f32[32] fusion(a, b), kind=kLoop, calls={
        x = f32[64] parameter(0)
        y = f32[64] parameter(1)
        both = f32[128] concatenate(x, y), dimensions={0}
        square = f32[4,32] reshape(both)
        row = f32[1,32] slice(square), slice={[3:4], [0:32]}
        ROOT r = f32[32] reshape(row)
      }
    }"""
    code = generate(plan_for("HloModule m\n" + text, "cuda"), keep_llvm=True)
    (prototype,) = re.findall(r"define ptx_kernel .*", code.llvm)
    assert len(re.findall(r"ptr noalias[^,]* align 16[^,]* dereferenceable\(\d+\)", prototype)) == 2
    assert len(code.description["operations"][0]["arguments"]) == 2


@pytest.mark.parametrize("target", ARCHES)
def test_explain_shows_what_a_kernel_takes_of_the_device(target, tmp_path, capsys):
    (path := tmp_path / "transpose.mlir").write_text(jax.jit(jnp.transpose).lower(shaped(64, 64)).as_text())
    command = ["explain", str(path), "--target", target, "--arch", ARCHES[target]]
    assert main([*command, "--json"]) == 0
    used = json.loads(capsys.readouterr().out)["kernels"][0]["gpu"]
    assert (used["threads"], used["workgroup_bytes"]) == (256, 32 * 33 * 4)
    if target == "rocm" or (target == "cuda" and find_ptxas()):
        assert 0 < used["registers"] <= 32 and used["occupancy"] == 1
    assert main(command) == 0 and "4,224 bytes of workgroup memory" in capsys.readouterr().out


def test_registers_and_workgroup_memory_limit_occupancy():
    gpu = gpu_of(fusion.Options(target="cuda", arch="sm_80").config())
    assert [occupancy(gpu, 256, *use) for use in ((0, 32), (0, 128), (40 << 10, 32))] == [1, 0.25, 0.5]


def test_a_launch_past_the_limits_is_refused():
    gpu = gpu_of(fusion.Options(target="vulkan", arch="subgroup8").config())
    assert gpu.grid(70_001) == (35_001, 2)
    with pytest.raises(fusion.FusionError, match="needs 512 threads in a group, and vulkan"):
        gpu.check("k", WorkDimensions(1, 512), 0, 1)
    with pytest.raises(fusion.FusionError, match="groups, and vulkan"):
        fusion.compile(jax.jit(jnp.negative).lower(shaped(1 << 22, 1 << 22)), target="vulkan", arch="subgroup8")


def test_offsets_past_32_bits_are_computed_in_64():
    code = generate(plan_for(jax.jit(lambda x: x[::-1] + 1).lower(shaped(1 << 17, 1 << 17)), "cuda"), keep_llvm=True)
    assert not re.search(r"(mul|shl)( nuw| nsw)* i32 %\w+, (-?131072|17|10|1024)\b", code.llvm)


@pytest.mark.parametrize(
    "function, message",
    [(lambda x: jax.lax.rng_uniform(x[0, 0], x[1, 1], (3,)), "draw has no emitter"), (jnp.linalg.eigvals, "geev")],
)
def test_an_op_with_no_gpu_emitter_is_refused_by_name(function, message):
    with pytest.raises(fusion.FusionError, match=message):
        fusion.compile(jax.jit(function).lower(shaped(20, 20)), target="cuda", arch="sm_80")


def test_what_a_target_cannot_do_is_refused():
    lowered = jax.jit(jnp.negative).lower(shaped(4))
    with pytest.raises(fusion.FusionError, match="strict_ieee"):
        fusion.compile(lowered, target="vulkan", arch="subgroup8", strict_ieee=True)
    with pytest.raises(fusion.FusionError, match="no runtime"):
        fusion.compile(lowered, target="rocm")(np.ones(4, np.float32))


def test_the_cpu_compiler_imports_nothing_of_the_gpu():
    code = "import sys, fusion.compiler, fusion.cli.emit; sys.exit(any(n.startswith(('fusion.gpu', 'emitters.gpu')) for n in sys.modules))"  # noqa: E501
    subprocess.run([sys.executable, "-c", code], check=True)
