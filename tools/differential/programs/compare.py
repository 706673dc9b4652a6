"""Running one program on both backends, and judging the difference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tools.differential.programs.draw import Program

# Results this close, for their size, agree. Others are judged against stock's in f64, where ours may be this many
# times as far off as stock's own.
_TOLERANCE, _SLACK = 1e-5, 16


@dataclass
class Run:
    """The results of two calls, the second on the results of the first, and what the callbacks saw."""

    results: list[np.ndarray] = field(default_factory=list)
    notes: list[int] = field(default_factory=list)
    notes_in_order: list[int] = field(default_factory=list)


@jax.jit
def _settle(x: Any) -> Any:
    return jax.lax.while_loop(lambda s: s[0] > 0.1, lambda s: (s[0] / 2, jnp.sin(s[1])), (1.0, x))[1]


def _names(mesh: Mesh, run: Run) -> dict[str, Any]:
    """What the text of a program refers to."""

    def noting(notes: list[int]) -> Any:
        def note(n: Any) -> np.ndarray:
            notes.append(int(n))
            return np.asarray(n)

        return note

    def by_rows(function: Any) -> Any:
        rows, whole = PartitionSpec(("a", "b")), PartitionSpec()
        inputs, outputs = (rows, rows, whole, whole, rows), (rows, rows, whole)
        return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def calls_jit(x: Any) -> np.ndarray:
        with jax.default_device(mesh.devices.flat[0]):
            return np.asarray(_settle(np.asarray(x))).astype(x.dtype)

    return {
        **{"jax": jax, "jnp": jnp, "lax": jax.lax, "np": np, "io_callback": io_callback},
        **{"by_rows": by_rows, "calls_jit": calls_jit, "CONVOLVED": ("NWC", "WIO", "NWC")},
        **{"note": noting(run.notes), "note_in_order": noting(run.notes_in_order)},
        "placed": lambda *spec: NamedSharding(mesh, PartitionSpec(*spec)),
        "LIKE": lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype),
    }


def _arguments(program: Program) -> list[np.ndarray]:
    rng, (rows, columns) = np.random.default_rng(program.seed), program.shape
    x, y = rng.standard_normal((2, rows, columns), np.float32)
    w = rng.standard_normal((columns, columns), np.float32) / np.float32(columns**0.5)
    if program.nan_weight:
        w[tuple(rng.integers(0, columns, 2))] = np.nan
    _, length, scale, equal = program.long or ("", 12, 1.0, True)
    v = (scale * (np.ones(length) if equal else rng.random(length) + 0.01)).astype(np.float32)
    return [x, y, rng.integers(0, 101, (), np.int32), w, rng.integers(0, 1000, rows, np.int32), v]


def run_on(platform: str, program: Program, wide: bool = False) -> Run:
    run, mesh = Run(), Mesh(np.reshape(jax.devices(platform)[: program.devices], program.mesh), ("a", "b"))
    names = _names(mesh, run)
    exec(program.source(), names)
    arrays = [a.astype(np.float64) if wide and a.dtype.kind == "f" else a for a in _arguments(program)]
    # XLA partitions a running sum into windows, which take quadratic time on both backends.
    splits = program.long and "cumsum" not in program.long[0] and len(arrays[-1]) % program.mesh[0] == 0
    specs = program.spec, program.spec, (), (), ("a",), ("a",) if splits else ()
    shardings = [names["placed"](*spec) for spec in specs]
    main = jax.jit(names["main"], donate_argnums=program.donated)
    for _ in range(2):
        arguments = [jax.device_put(array.copy(), each) for array, each in zip(arrays, shardings, strict=True)]
        results = [np.array(result) for result in main(*arguments)]
        for number, (argument, array) in enumerate(zip(arguments, arrays, strict=True)):
            assert number in program.donated or np.array_equal(argument, array, True), "an argument was overwritten"
        run.results += results
        arrays[2] = results[2] + 1  # other branches and trip counts
    jax.effects_barrier()
    return run


def verdicts(program: Program) -> Iterator[str]:
    """Why stock JAX cannot run the program, and then what is wrong with our run. Each is empty if all is well."""
    try:
        stock = run_on("cpu", program)
    except Exception as error:
        yield from (f"{error!r:.300}", "")
    else:
        yield ""
        yield _fault(program, stock)


def _fault(program: Program, stock: Run) -> str:
    """The text before the first colon is the kind of fault."""
    try:
        ours = run_on("fusion", program)
    except Exception as error:
        return f"{type(error).__name__}: {error!s:.600}"
    if (sorted(ours.notes), ours.notes_in_order) != (sorted(stock.notes), stock.notes_in_order):
        return f"other callbacks: {ours.notes + ours.notes_in_order} for {stock.notes + stock.notes_in_order}"
    exact: list[np.ndarray] = []
    for number, (got, wanted) in enumerate(zip(ours.results, stock.results, strict=True)):
        if got.dtype.kind == "i" or not np.array_equal(np.isnan(got), np.isnan(wanted)):
            if not np.array_equal(got, wanted):
                return f"a wrong result: number {number} is {got.ravel()[:8]} for {wanted.ravel()[:8]}"
            continue
        of_long = bool(program.long) and number % 4 == 3
        if _error(got, wanted, of_long) > _TOLERANCE:
            exact = exact or _in_f64(program)
            errors = [_error(each, exact[number], of_long) for each in (got, wanted)]
            if errors[0] > _TOLERANCE + _SLACK * errors[1]:
                return f"an inexact result: number {number} is off by {errors[0]:.2g}, and stock's by {errors[1]:.2g}"
    return ""


def _in_f64(program: Program) -> list[np.ndarray]:
    jax.config.update("jax_enable_x64", True)  # for every thread, since callbacks run on XLA's
    try:
        return run_on("cpu", program, wide=True).results
    finally:
        jax.config.update("jax_enable_x64", False)


def _error(got: np.ndarray, wanted: np.ndarray, each_by_itself: bool) -> float:
    finite = np.isfinite(wanted)
    size = np.abs(wanted[finite]) if each_by_itself else max(1.0, np.abs(wanted[finite]).max(initial=0))
    return float(np.nan_to_num(np.abs(got[finite].astype(float) - wanted[finite]) / size, nan=np.inf).max(initial=0))
