"""A short seeded slice of the tester's mode for JAX programs."""

import subprocess
import sys
from pathlib import Path

from tools.differential.programs.draw import draw_program, simpler


def test_random_programs_agree_with_stock_jax():
    command = [sys.executable, "-m", "tools.differential.programs", "--count", "12", "--no-shrink"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.stdout == "programs: 6 passed on one device, 6 passed on several devices\n", done.stdout + done.stderr


def test_a_simpler_program_is_shorter_or_plainer():
    program = next(each for each in map(draw_program, range(50)) if "while_loop" in each.source())
    candidates = list(simpler(program))
    assert any("while_loop" not in each.source() for each in candidates)
    assert all(each != program and len(each.source()) <= len(program.source()) for each in candidates)
