"""The opcode table: each op's kind, operands, attributes and cost.

Attributes are hashable: integers, strings, tuples, `Literal`s and `Computation`s. Dimension numbers keep
StableHLO's names. All operands of an elementwise op have the dimensions of its result.
"""

from typing import Literal

from hlo.dtypes import DType
from hlo.frozen import frozen

Kind = Literal["source", "elementwise", "movement", "reduction", "hero", "control"]


@frozen
class Opcode:
    name: str
    kind: Kind
    arity: int | None  # None where it varies
    attributes: tuple[str, ...]
    types: str  # of its first operand: p(red), i(nteger), f(loat), c(omplex)
    cost: int  # rough count of vector instructions for one f32 result

    def takes(self, dtype: DType) -> bool:
        return ("i" if dtype.is_integer else dtype.kind[0]) in self.types


OPCODES: dict[str, Opcode] = {}

# What passes have found out about a `while`. Its meaning is the same without them.
NOTES = frozenset(("settles", "parallel", "repeats", "form"))


def _define(
    names: str, kind: Kind, arity: int | None, attributes: str = "", types: str = "pifc", cost: int = 0
) -> None:
    for name in names.split():
        OPCODES[name] = Opcode(name, kind, arity, tuple(attributes.split()), types, cost)


def _elementwise(names: str, arity: int, types: str, cost: int, attributes: str = "") -> None:
    _define(names, "elementwise", arity, attributes, types, cost)


_define("parameter", "source", 0, "number")
_define("constant", "source", 0, "value")
_define("iota", "source", 0, "dimension", cost=1)

_elementwise("copy", 1, "pifc", 0)
_elementwise("convert", 1, "pifc", 1)
_elementwise("bitcast_convert", 1, "pifc", 0)  # between types of one width
_elementwise("abs negate", 1, "ifc", 1)
_elementwise("sign", 1, "ifc", 3)
_elementwise("not", 1, "pi", 1)
_elementwise("popcnt clz", 1, "i", 8)
_elementwise("floor ceil round_nearest_even is_finite", 1, "f", 1)
_elementwise("round_nearest_afz", 1, "f", 4)
_elementwise("reduce_precision", 1, "f", 8, "exponent_bits mantissa_bits")
_elementwise("real imag", 1, "fc", 0)
_elementwise("sqrt rsqrt", 1, "fc", 10)
_elementwise("exp expm1 log log1p logistic tanh sin cos", 1, "fc", 24)
_elementwise("cbrt tan asin acos atan sinh cosh asinh acosh atanh", 1, "fc", 40)
_elementwise("erf erfc erf_inv", 1, "f", 40)
_elementwise("lgamma digamma", 1, "f", 100)
_elementwise("add multiply", 2, "pifc", 1)
_elementwise("subtract", 2, "ifc", 1)
_elementwise("maximum minimum", 2, "pifc", 2)
_elementwise("divide", 2, "ifc", 8)
_elementwise("remainder", 2, "if", 24)
_elementwise("power", 2, "ifc", 70)
_elementwise("atan2", 2, "fc", 50)
_elementwise("next_after", 2, "f", 10)
_elementwise("complex", 2, "f", 0)
_elementwise("and or xor", 2, "pi", 1)
_elementwise("shift_left shift_right_arithmetic shift_right_logical", 2, "i", 1)
_elementwise("mulhi", 2, "i", 4)
_elementwise("compare", 2, "pifc", 1, "direction total_order")  # direction is EQ, NE, LT, LE, GT or GE
_elementwise("select", 3, "p", 1)
_elementwise("clamp", 3, "pifc", 4)  # (low, x, high)
_elementwise("fma", 3, "f", 1)

_define("broadcast", "movement", 1, "dimensions")  # the result dimension of each operand dimension
_define("reshape", "movement", 1)
_define("bitcast", "movement", 1)  # the same bytes under another shape and layout
_define("transpose", "movement", 1, "permutation")
_define("reverse", "movement", 1, "dimensions")
_define("slice", "movement", 1, "starts limits strides")
_define("dynamic_slice", "movement", None)  # (operand, *starts)
_define("dynamic_update_slice", "movement", None, cost=1)  # (operand, update, *starts)
_define("pad", "movement", 2, "low high interior", cost=1)
_define("concatenate", "movement", None, "dimension", cost=1)
_define(
    "gather", "movement", 2,
    "offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims start_index_map "
    "index_vector_dim slice_sizes",
    cost=6,
)  # fmt: skip

# Each result element folds a range of operand elements. `padding` holds a (low, high) pair for each dimension.
_define("reduce", "reduction", None, "dimensions body")  # (*inputs, *inits)
_define(
    "reduce_window", "reduction", None,
    "window_dimensions window_strides base_dilations window_dilations padding body",
)  # fmt: skip
_define("dot", "reduction", 2, "lhs_batch rhs_batch lhs_contracting rhs_contracting", cost=1)
_define(
    "convolution", "reduction", 2,
    # lhs_dims and out_dims are (batch, feature, *spatial). rhs_dims is (output feature, input feature, *spatial).
    "lhs_dims rhs_dims out_dims window_strides padding lhs_dilation rhs_dilation window_reversal "
    "feature_group_count batch_group_count",
    cost=1,
)  # fmt: skip

# The planner forms it: its body's last dot, with a softmax along the contracted dimension of operand `logits`.
# With a `least_maximum`, its last operand says how many keys each result needs once its maximum is above that.
_define("attention", "hero", None, "body logits least_maximum")
# And this: its body, whose dots and reductions are those of a backward pass on [batches..., keys, queries]. With
# `bounds` for each reduction, its last operand says how many keys each query needs while they hold.
_define("attention_gradient", "hero", None, "body bounds")
_define("cumulative", "hero", 2, "dimension reverse body")  # (input, init): an inclusive scan
_define("select_and_scatter", "hero", 3, "window_dimensions window_strides padding select scatter")
_define(
    "scatter", "hero", None,  # (*inputs, indices, *updates)
    "update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims "
    "scatter_dims_to_operand_dims index_vector_dim unique_indices body",
)  # fmt: skip
_define("sort", "hero", None, "dimension comparator")  # always stable
_define("ranks", "hero", None, "dimension comparator first")  # the planner forms it: a sort's slice from `first` on
_define("draw", "hero", 0)  # a u64 that differs each time it runs. It is an effect, so it is never shared or moved
_define("csr_dot", "hero", 4, "", "if")  # (values, row offsets, columns, dense matrix)
_define("top_k", "hero", 1, "k largest", "pif")  # along the last dimension; gives values and s32 indices
_define("fft", "hero", None, "fft_type fft_length", "fc")  # once complex types are split, each part is an array
# One dimension of an fft, which it may move. A real signal is one array, of even length. A complex one is its two parts
# or, once the planner has interleaved it, one array in whose last dimension the parts alternate.
_define("dft", "hero", None, "dimension result_dimension inverse divisor interleaved_operand interleaved_result", "f")
_define("cholesky", "hero", None, "lower", "fc")
_define("potrf", "hero", None, "lower", "fc")  # as in LAPACK: gives the factor beside the other triangle, and info
_define("getrf", "hero", None, "", "fc")  # as in LAPACK: gives both factors in one matrix, the pivots and info
# Small real matrices, with the batch as the last dimension. Info is 1 for one that is not finite.
_define("syevj", "hero", 1, "", "f")  # of the lower triangle: ascending eigenvalues, their vectors as columns, and info
_define("gesvj", "hero", 1, "", "f")  # of a tall matrix: descending singular values, V, a multiple of A V, and info
_define("geqrf", "hero", 1, "", "f")  # as in LAPACK: R above the reflections' vectors, and their factors
_define("orgqr", "hero", 2, "", "f")  # as in LAPACK: Q from those two
_define("triangular_solve", "hero", None, "left_side lower unit_diagonal transpose_a", "fc")

_define("get_tuple_element", "control", 1, "index")
_define("call", "control", None, "body")
_define("fusion", "control", None, "body")
_define("allocate", "control", 0)  # an array whose contents nothing may depend on
_define("while", "control", None, "condition body")
_define("case", "control", None, "branches")  # (s32 index, *arguments): every branch takes all the arguments
_define("optimization_barrier", "control", None)  # no result is used before every operand is computed
_define("custom_call", "control", None, "target config has_side_effect")
