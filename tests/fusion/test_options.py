import dataclasses
import os
import platform
from pathlib import Path

import pytest

from emitters.ir.target import Variant
from fusion.machine import cpu_quotas, memory_limits
from fusion.options import Options, available_cpus
from hlo.errors import FusionError


def test_keywords_beat_variables_and_variables_beat_defaults(monkeypatch):
    monkeypatch.setenv("FUSION_THREADS", "3")
    monkeypatch.setenv("FUSION_VARIANT", "scalar")
    monkeypatch.setenv("FUSION_STRICT_IEEE", "1")
    monkeypatch.setenv("FUSION_DISABLE", "tiled, nanokernel")
    config = Options.resolve(variant="vector", threads=None).config()
    assert (config.threads, config.variant, config.strict_ieee) == (3, Variant.VECTOR, True)
    assert config.disable == {"tiled", "nanokernel"}


def test_a_keyword_hides_a_bad_variable(monkeypatch):
    monkeypatch.setenv("FUSION_THREADS", "many")
    assert Options.resolve(threads=2).threads == 2
    with pytest.raises(FusionError, match=r"FUSION_THREADS.*'many'"):
        Options.resolve()


@pytest.mark.parametrize(
    "name, value",
    [
        ("thread", 2),
        ("threads", 0),
        ("threads", 1.5),
        ("threads", True),
        ("threads", 10**6),
        ("target", "tpu"),
        ("variant", 1),
        ("fallback", "ignore"),
        ("strict_ieee", "maybe"),
        ("disable", [1]),
        ("cache_dir", 7),
        ("arch", 80),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(FusionError, match=name):
        Options.resolve(**{name: value})


def test_options_are_frozen_values():
    options = Options(disable=["tiled"], cache_dir="relative")
    assert options.cache_dir == Path("relative").absolute()
    assert hash(options) == hash(dataclasses.replace(options))
    assert Options(cache_dir="off").cache_dir is None


@pytest.mark.skipif(platform.system() != "Linux", reason="needs affinity")
def test_threads_follow_affinity():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        assert available_cpus() == Options().threads == 1
    finally:
        os.sched_setaffinity(0, cpus)


def test_limits_of_both_cgroup_versions_and_of_parents(tmp_path):
    files = {
        "membership": "0::/a/b\n4:cpu,cpuacct:/job\n5:memory:/job\n",
        "a/b/memory.max": "4096",
        "a/memory.max": "max",
        "memory/memory.limit_in_bytes": "8192",
        "a/b/cpu.max": "max 100000",
        "a/cpu.max": "250000 100000",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path, tmp_path / "membership")) == [3, 1]
    assert list(memory_limits(tmp_path, tmp_path / "membership")) == [4096, 8192]
