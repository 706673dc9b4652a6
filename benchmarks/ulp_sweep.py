"""Measure the largest error of each transcendental, in units in the last place.

    python -m benchmarks.ulp_sweep [--dtype f32|f64] [--strict] [--stride N] [--between LOW HIGH] [--samples N] [op ...]

One-operand f32 ops take every Nth bit pattern, so `--stride 1` is exhaustive. Everything else is sampled.
The references are f64 for f32, and for f64 long double, or mpmath where NumPy has no such function.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import mpmath
import numpy as np
from scipy import special

from benchmarks.lanewise_kernels import Kernels, Loop, host_config
from emitters.values.builder import Value
from emitters.values.elemental import apply
from hlo.dtypes import BY_NAME, F32, DType
from hlo.opcodes import OPCODES

BOUND = 3
_CHUNK = 1 << 14
_MPMATH_SHARE = 500  # it is about this much slower than long double

REFERENCES: dict[str, Callable[..., np.ndarray]] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "log": np.log,
    "log1p": np.log1p,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "power": np.power,
    "erf": special.erf,
    "erfc": special.erfc,
    "erf_inv": lambda x: np.copysign(special.erfinv(x), x),
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, np.where(abs(x) < 1e-30, -np.log(abs(x)), special.gammaln(x))),
    "digamma": lambda x: np.where(x == 0, np.nan, special.digamma(x)),
}
_MPMATH = {
    "erf": mpmath.erf,
    "erfc": lambda x: mpmath.erfc(max(min(x, 40), -40)),
    "erf_inv": mpmath.erfinv,
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "digamma": mpmath.digamma,
}
HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant > 60


def reference(op: str, *inputs: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        if inputs[0].dtype != np.float64:
            return REFERENCES[op](*(x.astype(np.float64) for x in inputs))
        if op not in _MPMATH:
            return REFERENCES[op](*(x.astype(np.longdouble) for x in inputs))
        (x,) = inputs
        exact = REFERENCES[op](x).astype(np.longdouble)
        # SciPy supplies the poles and limits, but gives up early on results near the ends of the range.
        for i in np.flatnonzero(np.isfinite(x) & (x != 0) & (np.isfinite(exact) | (x > 1e300) & (op == "lgamma"))):
            with mpmath.workprec(100):
                mantissa, exponent = mpmath.frexp(_MPMATH[op](mpmath.mpf(x[i])))
                exact[i] = np.ldexp(np.longdouble(float(mantissa)) + float(mantissa - float(mantissa)), exponent)
        return exact


def _floor(op: str, x: np.ndarray) -> np.ndarray | float:
    """Below zero these two are differences, so near their zeros the error is measured on the size of the terms."""
    if op == "lgamma":
        return np.where(x < -0.5, 2, 0)
    return np.where(x < 0, np.maximum(2, np.log1p(abs(x))), 0) if op == "digamma" else 0


def errors(op: str, inputs: Sequence[np.ndarray], got: np.ndarray, strict_ieee: bool) -> np.ndarray:
    """Infinite for a wrong NaN, infinity or sign. By default, subnormals going in or coming out may be flushed."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        exact = reference(op, *inputs)
        size = np.clip(np.maximum(abs(exact), _floor(op, inputs[0])), info.smallest_normal, info.max)
        ulp = np.ldexp(exact.dtype.type(1), np.frexp(size)[1] - info.nmant - 1)
        beyond = np.ldexp(exact.dtype.type(1), info.maxexp)
        error = abs(np.clip(got.astype(exact.dtype), -beyond, beyond) - np.clip(exact, -beyond, beyond)) / ulp
        wrong = np.isnan(got) | np.isinf(exact) & np.isfinite(got)
        wrong |= (np.signbit(got) != np.signbit(exact)) & ((got == 0) | (exact == 0)) & (_floor(op, inputs[0]) == 0)
        error = np.where(np.isnan(exact), np.where(np.isnan(got), 0, np.inf), np.where(wrong, np.inf, error))
        if not strict_ieee:
            error[(got == 0) & ~wrong & (abs(exact) < info.smallest_normal + BOUND * ulp)] = 0
            for x in inputs:
                error[(x != 0) & (abs(x) < info.smallest_normal)] = 0
    return error


def edge_values(dtype: DType) -> np.ndarray:
    """The special values, and the places where some function changes method or leaves the range, with neighbours."""
    info = np.finfo(dtype.numpy)
    limits = np.array([info.smallest_subnormal, info.smallest_normal, info.max], np.float64)
    plain = [0, 0.5, 1, 1.5, 2, 3, 6.5, 1.4616321449683623, np.pi / 2, np.pi, 1e-20, 1e7, 2.0**60, np.inf, np.nan]
    with np.errstate(all="ignore"):
        x = np.array([*plain, *limits, *np.log(limits), np.log(limits[2]) + np.log(2)], dtype.numpy)
        x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
    return np.concatenate([x, -x])


def samples(op: str, dtype: DType, count: int, random: np.random.Generator) -> list[np.ndarray]:
    """Random bit patterns, uniform numbers at several scales, and numbers close to 1, 2 and multiples of pi/2."""
    info, share = np.finfo(dtype.numpy), count // 8

    def operand() -> np.ndarray:
        bits = np.frombuffer(random.bytes(share * dtype.bytes), dtype.numpy)
        small = random.uniform(-1, 1, share) * 2.0 ** -random.integers(0, info.nmant, share)
        parts = [random.uniform(-scale, scale, share) for scale in (1, 3, 30, 1.06 * np.log(float(info.max)))]
        parts += [1 / small, random.choice([-1, 0, 1, 2], share) + small, np.round(1 / small) * (np.pi / 2)]
        return random.permutation(np.concatenate([bits, np.concatenate(parts).astype(dtype.numpy)]))

    with np.errstate(all="ignore"):
        inputs = [operand() for _ in range(OPCODES[op].arity or 0)]
        if op == "power":  # half of the pairs get a result that is in range
            x, y = inputs[0][::2], inputs[1][::2]
            x[:] = abs(x)
            y[:] = random.uniform(-1.1, 1.1, len(y)) * info.maxexp / np.log2(x)
    return inputs


def _batches(op: str, dtype: DType, stride: int, between: Sequence[float], count: int) -> Iterator[list[np.ndarray]]:
    edges, random = edge_values(dtype), np.random.default_rng(0)
    yield [grid.ravel() for grid in np.meshgrid(*[edges] * (OPCODES[op].arity or 0))]
    if dtype is F32 and OPCODES[op].arity == 1:
        first, last = np.array(between, np.float32).view(np.uint32).tolist()
        for start in range(first, last + 1, stride * _CHUNK):
            x = np.arange(start, min(start + stride * _CHUNK, last + 1), stride, np.uint32).view(np.float32)
            yield from ([x], [-x])
    count //= _MPMATH_SHARE if dtype is not F32 and op in _MPMATH else 1
    for start in range(0, count, _CHUNK):
        yield samples(op, dtype, max(8, min(_CHUNK, count - start)), random)


def _apply(op: str, *operands: Value) -> Value:
    return apply(op, operands)


def loop_of(op: str, dtype: DType, lanes: int) -> Loop:
    return Loop(partial(_apply, op), [dtype] * (OPCODES[op].arity or 0), [dtype], lanes)


def known_op(name: str) -> str:
    """For argparse."""
    if name not in REFERENCES:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(REFERENCES)}")
    return name


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", type=known_op, default=list(REFERENCES))
    parser.add_argument("--dtype", choices=["f32", "f64"], default="f32")
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--stride", type=int, default=127)
    parser.add_argument("--between", type=float, nargs=2, default=[0, np.inf], help="the magnitudes to stride over")
    parser.add_argument("--samples", type=int, default=4_000_000)
    arguments = parser.parse_args()
    dtype, config, status = BY_NAME[arguments.dtype], host_config(arguments.strict), 0
    if dtype is not F32 and not HAS_LONG_DOUBLE:
        parser.error("long double is no wider than f64 on this machine")
    kernels = Kernels({op: loop_of(op, dtype, config.lanes(dtype)) for op in arguments.ops}, config)
    for op in arguments.ops:
        worst, where = -1.0, ""
        for inputs in _batches(op, dtype, arguments.stride, arguments.between, arguments.samples):
            (got,) = kernels(op, *inputs)
            error = errors(op, inputs, got, arguments.strict)
            if error[at := error.argmax()] > worst:
                worst, where = float(error[at]), f"{op}({', '.join(str(x[at]) for x in inputs)}) = {got[at]!s}"
        print(f"{op:10}{worst:6.2f}  {where}", flush=True)
        status |= worst > BOUND
    return status


if __name__ == "__main__":
    sys.exit(main())
