import hashlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusion
from fusion import cache, fingerprint
from fusion.cache import DiskCache, cached


def key(number):
    return hashlib.sha256(str(number).encode()).digest()


@pytest.fixture
def one_compiler(monkeypatch):
    monkeypatch.setattr(cache, "compiler_fingerprint", lambda: b"one")


def test_an_entry_comes_back_and_is_private(tmp_path):
    disk = DiskCache(tmp_path / "cache")
    assert disk.load(key(0)) is None
    disk.store(key(0), b"code")
    assert disk.load(key(0)) == b"code"
    path = disk.path(key(0))
    assert [stat.S_IMODE(p.stat().st_mode) for p in (disk.folder, path.parent, path)] == [0o700, 0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
        lambda path, other: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path, other: path.write_bytes(other.read_bytes()),
        lambda path, other: path.chmod(0o666),
        lambda path, other: (path.unlink(), os.mkfifo(path)),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    disk = DiskCache(tmp_path)
    disk.store(key(0), b"code")
    disk.store(key(1), b"other code")
    damage(disk.path(key(0)), disk.path(key(1)))
    assert disk.load(key(0)) is None
    disk.store(key(0), b"code")
    assert disk.load(key(0)) == b"code"


def test_a_folder_that_cannot_be_written_costs_nothing_else(tmp_path, one_compiler):
    (tmp_path / "file").touch()
    assert cached(tmp_path / "file" / "cache", lambda: 0, lambda: "made") == "made"


def test_a_full_disk_leaves_no_partial_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    DiskCache(tmp_path).store(key(0), b"code")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_size_is_bounded_and_what_is_in_use_stays(tmp_path):
    disk = DiskCache(tmp_path, max_bytes=16 * 3000)
    disk.store(key("used"), bytes(900))
    bystander = disk.path(key("used")).with_name("notes.txt")
    bystander.touch()
    for number in range(200):
        disk.store(key(number), bytes(900))
        os.utime(disk.path(key(number)), (number, number))
        assert disk.load(key("used"))
    disk.store(key("huge"), bytes(disk.max_bytes))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= disk.max_bytes
    assert bystander.exists()


def test_racing_writers_never_show_a_mixed_entry(tmp_path):
    disk = DiskCache(tmp_path)

    def race(number):
        disk.store(key(0), bytes([number]) * 100_000)
        return len(set(disk.load(key(0))))

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(race, range(40))) == {1}


def test_the_key_holds_the_inputs_and_the_compiler(tmp_path, monkeypatch, one_compiler):
    assert cached(tmp_path, lambda: {"a": {1, 2}, "b": 0}, lambda: 1) == 1
    assert cached(tmp_path, lambda: {"b": 0, "a": {2, 1}}, lambda: 2) == 1
    assert cached(tmp_path, lambda: {"b": 1, "a": {2, 1}}, lambda: 3) == 3
    monkeypatch.setattr(cache, "compiler_fingerprint", lambda: b"two")
    assert cached(tmp_path, lambda: {"a": {1, 2}, "b": 0}, lambda: 4) == 4


def test_source_edited_since_the_start_turns_the_cache_off(monkeypatch):
    monkeypatch.setattr(fingerprint, "_STARTED", float("inf"))
    assert fingerprint.compiler_fingerprint()
    monkeypatch.setattr(fingerprint, "_STARTED", -1.0)
    assert fingerprint.compiler_fingerprint() is None


def test_a_hit_skips_planning_and_other_options_or_constants_miss(tmp_path, monkeypatch, one_compiler):
    from fusion import compiler

    def result(amount, **options):
        text = f"""func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {{
          %c = stablehlo.constant dense<[{amount}.0, 0.0, 0.0]> : tensor<3xf32>
          %y = stablehlo.add %x, %c : tensor<3xf32>
          return %y : tensor<3xf32>
        }}"""
        return fusion.compile(text, cache_dir=tmp_path, **options)(np.ones(3, np.float32))[0][0]

    plans, plan = [], compiler.plan
    monkeypatch.setattr(compiler, "plan", lambda *arguments: plans.append(1) or plan(*arguments))
    assert (result(1), result(1), len(plans)) == (2, 2, 1)
    assert (result(2), result(1, strict_ieee=True), len(plans)) == (3, 2, 3)
