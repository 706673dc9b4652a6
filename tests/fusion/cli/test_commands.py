import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from emitters.cpu.backend import CpuBackend
from emitters.dispatch import classify
from fusion.cli import main
from hlo.ir import Instruction

GELU = str(Path(__file__).parents[3] / "examples" / "gelu.hlo")
FUSED = """HloModule fused
negated { p = f32[40] parameter(0)  ROOT n = f32[40] negate(p) }
ENTRY main {
  a = f32[40] parameter(0)
  b = f32[40] parameter(1)
  first = f32[40] fusion(a), kind=kLoop, calls=negated
  ROOT sum = f32[40] subtract(first, b)
}
"""


@pytest.fixture
def fusion(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fused.hlo").write_text(FUSED)

    def run(*argv):
        try:
            status = main(argv)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_example_runs_as_a_process():
    done = subprocess.run([sys.executable, "-m", "fusion", "run", GELU, "--check"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "check passed" in done.stdout


def test_arrays_come_from_files_and_go_to_one(fusion):
    a, b = np.arange(40, dtype=np.float32), np.ones(40, np.float32)
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("both.npz", x10=b, x9=a)
    assert fusion("run", "fused.hlo", "a.npy", "b.npy", "-o", "out.npy")[0] == 0
    assert fusion("run", "fused.hlo", "--threads=1", "both.npz", "-o", "out.npz")[0] == 0
    np.testing.assert_array_equal(np.load("out.npy"), -a - b)
    np.testing.assert_array_equal(np.load("out.npz")["arr_0"], -a - b)


def test_bfloat16_survives_a_file(fusion):
    Path("half.hlo").write_text(FUSED.replace("f32", "bf16"))
    np.save("a.npy", np.full(40, 1.5, ml_dtypes.bfloat16))
    assert fusion("run", "half.hlo", "a.npy", "a.npy", "-o", "out.npy")[0] == 0
    assert "{1.5, 1.5," in fusion("run", "half.hlo", "out.npy", "a.npy")[1]


def test_random_inputs_follow_the_seed(fusion):
    first, again, other = (fusion("run", "fused.hlo", "--seed", seed)[1].splitlines()[1] for seed in "112")
    assert first == again != other


def test_fusions_are_kept_unless_reformed(fusion):
    assert "2 kernels" in fusion("run", "fused.hlo", "--check")[1]
    assert "1 kernel," in fusion("run", "fused.hlo", "--reform")[1]
    assert "check passed" in fusion("run", "fused.hlo", "--kernel", "first", "--check")[1]
    assert fusion("emit", "fused.hlo", "--kernel", "first")[1].count("func.func") == 1


def test_a_failed_check_names_the_first_kernel_that_differs(fusion, monkeypatch):
    def function(x):
        return jax.lax.fori_loop(0, 3, lambda _, v: jnp.abs(jax.lax.optimization_barrier(v - 1)), x * 2)

    def wrong_abs(backend, plan, *rest):
        (stage, *_) = plan.fusion.stages
        if stage.hero.opcode == "abs":
            wrong = Instruction("negate", stage.hero.shape, stage.hero.operands)
            fused = replace(plan.fusion, stages=(replace(stage, results=(wrong,)),), outputs=(wrong,))
            plan = replace(classify(fused, backend), aliases=plan.aliases)
        return lower(backend, plan, *rest)

    lower = CpuBackend.lower
    monkeypatch.setattr(CpuBackend, "lower", wrong_abs)
    Path("loop.mlir").write_text(jax.jit(function).lower(np.zeros(500, np.float32)).as_text(debug_info=True))
    status, out, _ = fusion("run", "loop.mlir", "--check", "--cache-dir=off")
    assert status == 1
    assert "the first kernel that differs is abs" in out


def test_every_stage_is_printed_and_is_deterministic(fusion, monkeypatch):
    stages = fusion("emit", "fused.hlo", "--stage", "list")[1].split()
    assert {"imported", "simplify", "hlo", "program", "mlir", "fork-join", "llvm", "asm", "object"} <= set(stages)
    for stage in stages:
        assert fusion("emit", "fused.hlo", "--stage", stage, "-o", "out")[0] == 0
        assert Path("out").stat().st_size
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(GELU).read_bytes())))
    assembly = fusion("emit", "-", "--stage=asm", "--target=avx512")[1]
    assert "zmm" in assembly
    assert assembly == fusion("emit", GELU, "--stage=asm", "--target=avx512")[1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_an_odd_file_name_is_spelled_out(fusion):
    name = "\x1b[2J\udcff.hlo"
    Path(name).write_text(FUSED)
    assert r"\x1b[2J\udcff.hlo:7" in fusion("emit", name, "--stage=imported")[1]
    assert r"wrote \x1b[2J\udcff.hlo.o" in fusion("build", name, "-o", name)[1]


def test_a_page_and_the_text_go_to_two_files(fusion):
    assert fusion("explain", "fused.hlo", "--html=page.html", "-o", "text") == (0, "", "")
    assert "kernel sum" in Path("text").read_text() and "<script>" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("run missing.hlo", "missing.hlo"),
        ("run junk", "junk"),
        ("run fused.hlo junk", "junk is not a .npy or .npz file"),
        ("run fused.hlo cut.npy", "cut.npy cannot be read"),
        ("run fused.hlo one.npy", "takes 2 arguments"),
        ("run fused.hlo one.npy one.npy", "must be f32[40], but is f64[40]"),
        ("run fused.hlo --threads 0", "threads"),
        ("run fused.hlo --seed -1", "--seed"),
        ("run fused.hlo --kernel third", "the kernels are first, sum"),
        ("run fused.hlo -o no/folder.npz", "cannot write no/folder.npz"),
        ("run fused.hlo --nonsense", "--nonsense"),
        ("emit fused.hlo --stage nonsense -o kept", "the stages are imported"),
        ("build fused.hlo -o -", "must name a file"),
        ("nonsense", "invalid choice"),
    ],
)
def test_bad_input_is_status_2_and_one_message(fusion, argv, cause):
    np.save("one.npy", np.zeros(40))
    Path("cut.npy").write_bytes(Path("one.npy").read_bytes()[:-9])
    Path("junk").write_text("not a program")
    Path("kept").write_text("as it was")
    status, _, error = fusion(*argv.split())
    assert status == 2
    assert cause in error
    assert Path("kept").read_text() == "as it was"
