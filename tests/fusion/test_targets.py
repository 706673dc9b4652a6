from dataclasses import replace

import pytest

from fusion import targets
from fusion.targets import check_runnable, is_x86, resolve_target
from hlo.errors import FusionError


def test_the_host_runs_its_own_code():
    host = resolve_target("host")
    check_runnable(host)
    assert host.l1_bytes <= host.l2_bytes <= host.l3_bytes


@pytest.mark.parametrize(
    "name, arch, vector_bytes, registers, feature",
    [
        ("avx2", "haswell", 32, 16, "fma"),
        ("avx512", "znver5", 64, 32, "avx512bf16"),
        ("amx", None, 64, 32, "amx-tile"),
        ("neon", None, 16, 32, "neon"),
        ("host", "cascadelake", 64, 32, "avx512vnni"),
    ],
)
def test_named_targets(name, arch, vector_bytes, registers, feature):
    target = resolve_target(name, arch)
    assert (target.vector_bytes, target.vector_registers) == (vector_bytes, registers)
    assert feature in target.features


def test_an_older_target_on_a_newer_host_keeps_to_its_instructions(monkeypatch):
    host = resolve_target("amx", "graniterapids")
    monkeypatch.setattr(targets, "_host", lambda: host)
    target = resolve_target.__wrapped__("avx2")
    assert (target.cpu, target.vector_bytes) == ("graniterapids", 32)
    assert not [feature for feature in target.features if feature.startswith(("avx512", "amx"))]


@pytest.mark.parametrize("name, arch", [("cuda", "sm_10"), ("sparc", None), ("avx2", "apple-m1"), ("host", "pentium")])
def test_a_bad_target_is_named(name, arch):
    with pytest.raises(FusionError, match=arch or name):
        resolve_target(name, arch)


def test_code_that_cannot_run_here_is_refused():
    host = resolve_target("host")
    with pytest.raises(FusionError, match="lacks absent"):
        check_runnable(replace(host, features=host.features | {"absent"}))
    with pytest.raises(FusionError, match="cannot run on this machine"):
        check_runnable(resolve_target("neon" if is_x86(host) else "avx2"))
