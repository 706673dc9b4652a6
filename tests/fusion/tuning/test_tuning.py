import json
from dataclasses import replace

import numpy as np
import pytest

import fusion
from emitters.ir.target import Overlap, Tuning, Variant
from fusion.cli import main
from fusion.compiler import plan
from fusion.tuning import search
from fusion.tuning_records import Record, TuningWarning, load_records, records_folder, save_record, target_digest
from hlo.read import read_module

SOURCE = """HloModule two
ENTRY main {
  x = f32[200000] parameter(0)
  y = f32[150000] parameter(1)
  a = f32[200000] multiply(x, x)
  b = f32[150000] add(y, y)
  ROOT both = (f32[200000], f32[150000]) tuple(a, b)
}"""
TARGET = fusion.Options.resolve().config().target


@pytest.fixture
def source(tmp_path):
    (tmp_path / "two.hlo").write_text(SOURCE)
    return str(tmp_path / "two.hlo")


def record(tuning):
    key = plan(read_module(SOURCE), fusion.Options.resolve()).kernels[0].plan.fusion.key
    return Record(key, TARGET.cpu, target_digest(TARGET), tuning)


def test_a_later_compile_picks_a_record_up_even_past_the_code_cache(tmp_path):
    assert "async.execute" in fusion.compile(SOURCE, cache_dir=tmp_path, threads=2).kernels[0].mlir
    save_record(tmp_path, record(Tuning(Variant.VECTOR, Overlap.STAGED, unroll=1)))
    executable = fusion.compile(SOURCE, cache_dir=tmp_path, threads=2)
    tuned, other = executable.kernels
    assert "dma_start" in tuned.mlir and "async.execute" not in tuned.mlir and "async.execute" in other.mlir
    assert tuned.work_dimensions.tile == (TARGET.vector_bytes // 4,)
    x, y = np.arange(200000, dtype=np.float32), np.ones(150000, np.float32)
    np.testing.assert_array_equal(executable(x, y)[0], x * x)
    assert "dma_start" not in fusion.compile(SOURCE, cache_dir=tmp_path, variant="threads").kernels[0].mlir


@pytest.mark.filterwarnings("error")
def test_a_record_of_the_first_release_still_finds_its_kernel(tmp_path):
    stored = {
        "version": 1,
        "key": "c81ede418d0ae0185b008b634d06fceebf5ebcc53965a6f9769e9c838fd8902d",
        "cpu": TARGET.cpu,
        "target": target_digest(TARGET),
        "tuning": {"variant": "vector", "overlap": "staged", "unroll": 1, "tile_bytes": 4096, "block_vectors": 2},
        "checksum": "14202466450ca0f1",
    }
    records_folder(tmp_path).mkdir()
    (records_folder(tmp_path) / "stored.json").write_text(json.dumps(stored))
    assert "dma_start" in fusion.compile(SOURCE, cache_dir=tmp_path).kernels[0].mlir


@pytest.mark.filterwarnings("error")
def test_records_of_other_chips_are_passed_over_in_silence(tmp_path):
    save_record(tmp_path, replace(record(Tuning(unroll=2)), cpu="pentium"))
    assert not load_records(tmp_path, TARGET)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[:40], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"unroll": 2', '"unroll": 4'), "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
    ],
)
def test_a_bad_record_is_skipped_with_a_warning(tmp_path, spoil, reason):
    good = record(Tuning(unroll=2))
    save_record(tmp_path, good)
    (path,) = records_folder(tmp_path).iterdir()
    path.write_text(spoil(path.read_text()))
    save_record(tmp_path, replace(good, key=b"other"))
    with pytest.warns(TuningWarning, match=reason):
        assert load_records(tmp_path, TARGET) == {(b"other", good.tuning)}


def test_an_interrupted_tune_keeps_its_earlier_records(source, tmp_path, monkeypatch, capsys):
    def knobs(plan, config):
        if list(tmp_path.glob("tuning/*")):
            raise KeyboardInterrupt
        return {"unroll": (1,)}

    monkeypatch.setattr(search, "knobs", knobs)
    monkeypatch.setattr("fusion.cli.tune.kernel_timings", lambda *_: [(1, 1.0), (1, 1.0)])
    assert main(["tune", source, "--cache-dir", str(tmp_path), "--budget", "600"]) == 130
    assert len(load_records(tmp_path, TARGET)) == 1
    out, err = capsys.readouterr()
    assert "1 candidates" in out and "%" in err


@pytest.mark.parametrize(("last", "kept"), [(0.5, Tuning(unroll=16)), (1.1, Tuning())])
def test_a_winner_must_also_win_the_last_race(source, tmp_path, monkeypatch, last, kept):
    races = iter([[1.0], [1.0, 0.5], [1.0, 0.5], [1.0, last]])
    monkeypatch.setattr(search, "knobs", lambda *_: {"unroll": (16,)})
    monkeypatch.setattr(search, "_race", lambda _: next(races))
    name = plan(read_module(SOURCE), fusion.Options.resolve()).kernels[0].name
    assert main(["tune", source, "--kernel", name, "--cache-dir", str(tmp_path), "--budget", "600"]) == 0
    assert [tuning for _, tuning in load_records(tmp_path, TARGET)] == [kept]


def test_a_candidate_with_wrong_results_is_rejected(source, tmp_path, monkeypatch, capsys):
    wrong = plan(read_module(SOURCE.replace("multiply", "subtract")), fusion.Options.resolve()).kernels[0].plan
    planned = search.KernelSearch._planned

    def miscompiled(self, tuning):
        if tuning.unroll:
            self._kernel = replace(self._kernel, calls=(replace(self._kernel.calls[0], plan=wrong),))
        return planned(self, tuning)

    monkeypatch.setattr(search, "knobs", lambda *_: {"unroll": (1,)})
    monkeypatch.setattr(search.KernelSearch, "_planned", miscompiled)
    name = plan(read_module(SOURCE), fusion.Options.resolve()).kernels[0].name
    assert main(["tune", source, "--kernel", name, "--cache-dir", str(tmp_path), "--budget", "600"]) == 1
    assert "rejected" in capsys.readouterr().out
    assert [tuning for _, tuning in load_records(tmp_path, TARGET)] == [Tuning()]


@pytest.mark.parametrize("flags", [["--budget", "0"], ["--cache-dir", "off"], ["--variant", "scalar"]])
def test_bad_flags_are_refused(source, tmp_path, flags, capsys):
    assert main(["tune", source, "--cache-dir", str(tmp_path), *flags]) == 2
    assert capsys.readouterr().err.startswith("fusion: error:")


def test_the_ladder_has_every_rung(source, capsys):
    assert main(["bench", source, "--ladder", "--json", "--seconds", "0.001"]) == 0
    rungs = json.loads(capsys.readouterr().out)["rungs"]
    assert [rung["variant"] for rung in rungs] == ["scalar", "vector", "threads", "double_buffer", "auto"]
    assert all(rung["seconds"] > 0 and rung["predicted_seconds"] > 0 for rung in rungs)
