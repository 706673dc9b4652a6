"""The manual's examples: `python` blocks run, and `console` blocks print what they show, where ... is anything."""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fusion
import fusion.extend
import fusion.testing
from fusion.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = ["getting-started", "gelu", "writing-an-emitter", "cli", "troubleshooting"]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def run(command, capfd):
    if command.startswith("fusion "):
        status = main(shlex.split(command)[1:])
    else:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        status = subprocess.run(command, shell=True, env=os.environ | {"PATH": path}).returncode
    out, err = capfd.readouterr()
    return status, out or err


@pytest.mark.parametrize("name", PAGES)
def test_the_examples_do_what_the_page_shows(name, tmp_path, monkeypatch, capfd):
    for folder in ("examples", "tests/emitters/hlo"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(tmp_path)
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```$", page(name), re.M | re.S):
        if language == "python":
            exec(block, {})
        for example in re.split(r"^\$ ", block, flags=re.M)[1:] if language == "console" else ():
            command, _, shown = example.partition("\n")
            status, output = run(command, capfd)
            assert status == (2 if shown.startswith("fusion: error") else 0), f"{command}\n{output}"
            position = 0
            for piece in re.split(r"\.\.\.\n?", shown.rstrip("\n")):
                position = output.find(piece, position)
                assert position >= 0, f"{command} does not print {piece!r}:\n{output[:4000]}"


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page(name)):
        assert (ROOT / "docs" / target).exists(), target


def test_the_tutorial_shows_its_files_whole_and_the_emitter_is_short():
    emitter, case = ((ROOT / "examples" / name).read_text() for name in ("reverse_emitter.py", "reverse.hlo"))
    assert emitter in page("writing-an-emitter") and case in page("writing-an-emitter")
    assert len(emitter.splitlines()) < 60
    assert (ROOT / "examples" / "column_sum_emitter.py").read_text() in page("writing-an-emitter")


def test_the_public_surface_is_documented():
    assert all(f"| `{option.name}` |" in page("cli") for option in dataclasses.fields(fusion.Options))
    assert all(f"\n## {command}\n" in page("cli") for command in COMMANDS)
    assert all(f"`fusion.{name}" in page("cli") for name in fusion.__all__)
    assert all(f"`fusion.testing.{name}" in page("cli") for name in fusion.testing.__all__)
    assert all(f"| `{name}` |" in page("writing-an-emitter") for name in fusion.extend.__all__)
