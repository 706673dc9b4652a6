import json
import sys
from pathlib import Path

from fusion.cli import main

LOOP = """HloModule steps
more { s = (s32[], f32[900]) parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant(50)
  ROOT c = pred[] compare(i, n), direction=LT }
step { s = (s32[], f32[900]) parameter(0)  i = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
  x = f32[900] get-tuple-element(s), index=1  y = f32[900] tanh(x)  j = s32[] add(i, one)
  ROOT t = (s32[], f32[900]) tuple(j, y) }
ENTRY main { x = f32[900] parameter(0)  zero = s32[] constant(0)  s = (s32[], f32[900]) tuple(zero, x)
  ROOT w = (s32[], f32[900]) while(s), condition=more, body=step }
"""
GELU = str(Path(__file__).parents[3] / "examples" / "gelu.hlo")


def test_kernels_in_a_loop_are_counted_compared_plotted_and_traced(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("loop.hlo").write_text(LOOP)
    flags = ["--disable=iterate", "--seconds=0.01", "--json", "--plot=p.svg", "--trace=t.json"]
    assert main(["bench", "loop.hlo", *flags]) == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    (tanh,) = (kernel for kernel in result["kernels"] if kernel["name"] == "y")
    assert (tanh["calls"], tanh["bytes"], tanh["flops"]) == (50, 7200, 900)
    assert tanh["xla_seconds"] and result["xla_seconds"] and result["peak_flops"] and not err
    assert "<svg" in Path("p.svg").read_text()
    slices = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {"steps", "y"} <= {event["name"] for event in slices}


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", GELU, "--plot=p.png"]) == 2
    assert "hlo-fusion[plot]" in capsys.readouterr().err
