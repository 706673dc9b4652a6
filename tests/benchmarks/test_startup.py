import importlib
from pathlib import Path


def test_a_script_whose_number_differs_fails_the_run(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    startup = importlib.import_module("startup")
    (same := tmp_path / "same.py").write_text("print(1.5)")
    (other := tmp_path / "other.py").write_text("import os; print(len(os.environ['JAX_PLATFORMS']))")
    monkeypatch.setattr(startup, "SCRIPTS", [same, other])
    assert startup.main(["-k", "same", "--turns", "1"]) == 0
    assert startup.main(["--turns", "1"]) == 1 and "`other` DIFFERS" in capsys.readouterr().out
