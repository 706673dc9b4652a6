import itertools

import numpy as np
import pytest

from benchmarks.lanewise_kernels import Kernels, Loop, host_config
from emitters.values.elemental import apply
from hlo.dtypes import BY_NAME, PRED, S8, S32, U4, U64
from hlo.opcodes import OPCODES

INTEGERS = [dtype for dtype in BY_NAME.values() if dtype.is_integer]
DIRECTIONS = {"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater}
DIRECTIONS["GE"] = np.greater_equal


def references(dtype):
    """Each op on Python's integers, before wrapping."""
    bits = dtype.bits
    size = 1 << bits

    def quotient(x, y):
        return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) if y else -1

    def signed(x):
        return (x + size // 2) % size - size // 2

    return {
        "abs": abs,
        "negate": lambda x: -x,
        "sign": lambda x: (x > 0) - (x < 0),
        "not": lambda x: ~x,
        "popcnt": lambda x: (x % size).bit_count(),
        "clz": lambda x: bits - (x % size).bit_length(),
        "and": lambda x, y: x & y,
        "or": lambda x, y: x | y,
        "xor": lambda x, y: x ^ y,
        "add": lambda x, y: x + y,
        "subtract": lambda x, y: x - y,
        "multiply": lambda x, y: x * y,
        "divide": quotient,
        "remainder": lambda x, y: x - quotient(x, y) * y,
        "power": lambda x, y: pow(x, y % 64 if x % 2 else y, size) if y >= 0 else x ** (y % 2) if abs(x) == 1 else 0,
        "maximum": max,
        "minimum": min,
        "mulhi": lambda x, y: x * y >> bits,
        "shift_left": lambda x, y: x << min(y % size, bits),
        "shift_right_logical": lambda x, y: x % size >> y % size,
        "shift_right_arithmetic": lambda x, y: signed(x) >> y % size,
        "clamp": lambda low, x, high: min(max(x, low), high),
    }


def wrapped(numbers, dtype):
    low, _ = dtype.integer_range
    return [(number - low) % (1 << dtype.bits) + low for number in numbers]


def edges(dtype):
    low, high = dtype.integer_range
    numbers = [low, low + 1, -3, -1, 0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, 65, high // 2 + 1, high - 1, high]
    return sorted(set(wrapped(numbers, dtype)))


def operands(dtype):
    random = np.random.default_rng(0)
    pairs = list(itertools.product(edges(dtype), repeat=2))
    pairs += [(int(x), int(y) >> int(y) % dtype.bits) for x, y in random.integers(-(2**63), 2**63, (200, 2))]
    x, y = (wrapped(column, dtype) for column in zip(*pairs, strict=True))
    return [x, y, x[::-1]]


def check(op, dtype, columns, got):
    expected = map(references(dtype)[op], *columns[: OPCODES[op].arity])
    assert got.tolist() == wrapped(expected, dtype), op


@pytest.mark.parametrize(("dtype", "lanes"), [*zip(INTEGERS, itertools.cycle([3, 8, 5])), (S32, 1), (U64, 1)], ids=str)
def test_every_op_matches_python(dtype, lanes):
    ops, columns = list(references(dtype)), operands(dtype)

    def body(*values):
        order = [apply("compare", values[:2], attributes={"direction": direction}) for direction in DIRECTIONS]
        return [apply(op, values[: OPCODES[op].arity]) for op in ops] + order

    loop = Loop(body, [dtype] * 3, [dtype] * len(ops) + [PRED] * len(DIRECTIONS), lanes)
    results = Kernels({0: loop}, host_config())(0, *(np.array(column, dtype.numpy) for column in columns))
    for op, got in zip(ops, results, strict=False):
        check(op, dtype, columns, got)
    for compare, got in zip(DIRECTIONS.values(), results[len(ops) :], strict=True):
        assert got.tolist() == compare(*(np.array(column, object) for column in columns[:2])).tolist()


@pytest.mark.parametrize("dtype", [U4, S8, S32, U64], ids=str)
def test_a_constant_right_operand_changes_no_result(dtype):
    ops = ["divide", "remainder", "power", "shift_left", "shift_right_logical", "shift_right_arithmetic"]
    constants = wrapped([0, 1, 3, -1, dtype.bits, dtype.integer_range[0]], dtype)
    cases, x = list(itertools.product(ops, constants)), operands(dtype)[0]

    def body(value):
        return [apply(op, [value, value.builder.constant(y, dtype)]) for op, y in cases]

    results = Kernels({0: Loop(body, [dtype], [dtype] * len(cases), 4)}, host_config())(0, np.array(x, dtype.numpy))
    for (op, y), got in zip(cases, results, strict=True):
        check(op, dtype, [x, [y] * len(x)], got)


def test_predicates_add_as_or_and_multiply_as_and():
    x, y = np.array([[False, False, True, True], [False, True, False, True]])
    expected = {"add": x | y, "or": x | y, "maximum": x | y, "multiply": x & y, "and": x & y, "minimum": x & y}
    expected |= {"xor": x ^ y, "not": ~x, "clamp": (x | y) & x, "select": np.where(x, y, x)}

    def body(a, b):
        order = [apply("compare", [a, b], attributes={"direction": direction}) for direction in DIRECTIONS]
        return [apply(op, [a, b, a][: OPCODES[op].arity]) for op in expected] + order

    results = Kernels({0: Loop(body, [PRED] * 2, [PRED] * 16, 4)}, host_config())(0, x, y)
    np.testing.assert_array_equal(results, [*expected.values(), *(compare(x, y) for compare in DIRECTIONS.values())])
