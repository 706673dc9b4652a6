import functools
import io
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from fusion.cli import main
from hlo.errors import FusionError
from hlo.read import isolation, read_module

ROOT = Path(__file__).parents[3]
ENDLESS = """HloModule endless
more { x = f32[] parameter(0)  one = f32[] constant(100)  ROOT c = pred[] compare(x, one), direction=LT }
step { x = f32[] parameter(0)  ROOT y = f32[] sine(x) }
ENTRY main { x = f32[] parameter(0)  ROOT w = f32[] while(x), condition=more, body=step }
"""


@pytest.fixture
def refusal(tmp_path, capsys):
    def run(contents, command="run"):
        (tmp_path / "input").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        assert main([command, str(tmp_path / "input")]) == 2
        message = capsys.readouterr().err
        assert "internal error" not in message
        return message

    return run


def test_mutated_inputs_run_or_are_refused():
    done = subprocess.run(
        [sys.executable, ROOT / "tools/mutate_inputs.py", "--count=40"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_module_too_large_for_memory_is_refused_before_it_is_touched(refusal):
    assert "bytes of memory" in refusal("x = f32[1099511627776] parameter(0)\nROOT y = f32[1099511627776] negate(x)")


@pytest.mark.parametrize("words", ["run", "bench --ladder", "tune"])
def test_an_endless_loop_meets_the_time_limit(words, tmp_path):
    command = [sys.executable, "-m", "fusion", *words.split(), "-", "--timeout=0.05", f"--cache-dir={tmp_path}"]
    done = subprocess.run(command, input=ENDLESS, capture_output=True, text=True)
    assert done.returncode == 2 and "still running" in done.stderr


def test_a_name_that_is_not_utf8_does_not_abort(refusal):
    def marked(x):
        with jax.named_scope("MARK"):
            return -x

    bytecode, x = io.BytesIO(), np.ones(3, np.float32)
    jax.jit(marked).lower(x).compiler_ir().operation.write_bytecode(bytecode)
    for data in (bytecode.getvalue(), bytes(jax.export.export(jax.jit(marked))(x).serialize())):
        refusal(data.replace(b"test_bad_input", b"test_bad_inpu\xff"))


def test_a_parser_that_spins_is_stopped(monkeypatch):
    monkeypatch.setattr(isolation, "PARSE_CPU_SECONDS", 0.05)
    with pytest.raises(FusionError, match="x: it is damaged"):
        isolation.isolated(functools.partial(sum, range(1 << 62)), "x", 0)


def test_a_file_that_is_cut_short_says_so(refusal):
    assert "cut short" in refusal(ENDLESS[:-30])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("ROOT", "\x1b[1;32mROOT\x1b[0m"),
        lambda text: f"I1225 10:00:00 service.cc:12] The module:\n\n{text}",
        lambda text: f"/* HloModule\nHloModule old */\n{text}\f\n",
    ],
)
def test_text_from_a_terminal_or_a_log_reads_as_the_clean_text(saved):
    assert read_module(saved(ENDLESS).encode()).entry.key == read_module(ENDLESS).entry.key


def test_a_syntax_error_shows_its_line(refusal):
    assert "input:2:1: expects name, in '> more {" in refusal(ENDLESS.replace("\nmore", "\n> more"))
    assert "holds 2 modules" in refusal(ENDLESS * 2)


@pytest.mark.parametrize(
    ("shape", "cause"), [("f32[4,9223372036854775807]", "too many elements"), ("token[4,4]", "no dimensions")]
)
def test_a_shape_that_xla_gives_up_on_has_a_line(refusal, shape, cause):
    message = refusal(f"ENTRY main {{\n x = {shape} parameter(0)\n ROOT y = {shape} negate(x)\n}}")
    assert "input:2: " in message and cause in message


def test_metadata_about_other_text_is_not_a_line_of_this_file():
    text = 'x = f32[] parameter(0)\nROOT y = f32[] negate(x), metadata={source_file="-" source_line=70}'
    assert str(read_module(text).entry.roots[0].source) == "<input>:2"
