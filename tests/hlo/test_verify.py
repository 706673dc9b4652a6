import pytest

from hlo import ops
from hlo.dtypes import F32, S32
from hlo.errors import FusionError
from hlo.ir import Computation, Instruction, Module
from hlo.provenance import Source
from hlo.shape import Shape
from hlo.verify import verify

X, N = ops.parameter(0, Shape(F32, (2, 3))), ops.parameter(1, Shape(S32, (2, 3)))
ZERO = ops.constant(0, F32)
PAIR = Instruction("top_k", [Shape(F32, (2, 1)), Shape(S32, (2, 1))], [X], {"k": 1, "largest": True})
DOT = {"lhs_batch": (), "rhs_batch": (), "lhs_contracting": (1,), "rhs_contracting": (0,)}
EFFECT = {"target": "print", "config": (), "has_side_effect": True}


@pytest.mark.parametrize(
    ("root", "message"),
    [
        (Instruction("frobnicate", X.shape, [X]), "no such opcode"),
        (Instruction("add", X.shape, [X]), "takes 2 operands, not 1"),
        (Instruction("add", X.shape, [X, N]), r"do not match: f32\[2,3\], s32\[2,3\]"),
        (
            Instruction("exp", N.shape, [N], name="e", source=Source("a.py", 3)),
            r"e \(exp\) at a.py:3: .* not defined for s32",
        ),
        (Instruction("transpose", X.shape, [X]), r"attributes must be \['permutation'\]"),
        (Instruction("transpose", X.shape, [X], {"permutation": (1, 0)}), r"must be f32\[3,2\], not f32\[2,3\]"),
        (Instruction("reverse", X.shape, [X], {"dimensions": [0]}), "malformed"),
        (Instruction("reshape", Shape(F32, (5,)), [X]), "differ in size"),
        (Instruction("dot", X.shape, [X, X], DOT), "contracting dimensions"),
        (ops.reduce([X], [ZERO], [0], ops.reducer("add", S32))[0], "parameters of its body"),
        (Instruction("negate", PAIR.shape, [PAIR]), "one must be picked"),
        (PAIR, "a root must have one result"),
        (ops.parameter(0, X.shape), "not a parameter of main"),
        (Instruction("custom_call", X.shape, [X], EFFECT), "does not list it"),
    ],
)
def test_a_broken_rule_is_named(root, message):
    with pytest.raises(FusionError, match=message):
        verify(Module("m", Computation("main", (X, N), (root,))))
