"""Running nanokernels for instructions that this machine lacks, with each such op spelled out in portable ones.

The definitions follow Intel's manuals. Everything else in the kernel is what the real target would run.
"""

from dataclasses import replace
from unittest import mock

from mlir import ir

from emitters.values.builder.editing import find_ops
from fusion.toolchain import lowering, pipeline
from tests.emitters.nanokernel.cases import check, config_for


def emulated(cases, features, wide, name="host", tolerance=0):
    """Like `check`, on a target that has `features` and no other instruction for dots."""
    real = config_for(wide)
    plain = real.target.features - {"avx512bf16", "avx512vnni", "avxvnni", "avxneconvert"}
    config = replace(real, target=replace(real.target, name=name, features=plain | set(features.split())))
    lower, translate = lowering.lower_nanokernels, pipeline.LlvmModule

    def lower_and_emulate(module, config):
        lower(module, config)
        _emulate(module)

    with (
        mock.patch.object(lowering, "lower_nanokernels", lower_and_emulate),
        mock.patch.object(pipeline, "LlvmModule", lambda module, _, effort: translate(module, real.target, effort)),
    ):
        return check(cases, config, tolerance)


def _emulate(module):
    for op in (*find_ops(module, "scf.for"), *find_ops(module, "scf.if")):
        for value in (*op.results, *op.regions[0].blocks[0].arguments):
            if _is_tile(value):
                value.set_type(ir.Type.parse(_as_vector(value.type)))
    for name, spell in _OPS.items():
        for op in find_ops(module, name):
            if text := spell(op):
                _inline(op, text)


def _is_tile(value):
    return str(value.type).startswith("!amx.tile")


def _as_vector(kind):
    """A tile as its 256 words. Words of bytes or of bf16 are integers."""
    return "vector<256xf32>" if "xf32" in str(kind) else "vector<256xi32>"


def _inline(op, text):
    """Put `text` in the place of `op`. Its operands are %0, %1 and so on, and its result is %r."""
    arguments = ", ".join(f"%{n}: {operand.type}" for n, operand in enumerate(op.operands))
    function = ir.Module.parse(f"func.func @f({arguments}) {{\n{text}\nreturn\n}}")
    block = function.body.operations[0].regions[0].blocks[0]
    steps = list(block.operations)[:-1]
    for step in steps:
        step.move_before(op)
    for argument, operand in zip(block.arguments, op.operands, strict=True):
        argument.replace_all_uses_with(operand)
    for result in op.results:
        result.replace_all_uses_with(steps[-1].results[0])
    op.erase()


def _dot(lanes, total, a, b, kinds):
    """Lane i of %r is that of `total`, plus the products of the members of word i of `a` and of `b`."""
    words, bits = f"vector<{lanes}xi32>", int(kinds[0][-2:].lstrip("su"))
    sums, suffix = (f"vector<{lanes}xf32>", "f") if kinds[0] == "bf16" else (words, "i")
    lines = [f"%down = arith.constant dense<{32 - bits}> : {words}"]
    for n in range(32 // bits):
        lines.append(f"%up{n} = arith.constant dense<{32 - bits - n * bits}> : {words}")
        for side, (value, kind) in zip("ab", zip((a, b), kinds, strict=True), strict=True):
            shift = "shrsi" if kind[0] == "s" else "shrui"
            lines += [
                f"%top{side}{n} = arith.shli {value}, %up{n} : {words}",
                f"%low{side}{n} = arith.{shift} %top{side}{n}, %down : {words}",
            ]
            if kind == "bf16":
                lines.append(f"%high{side}{n} = arith.shli %low{side}{n}, %down : {words}")
            source = f"%{'high' if kind == 'bf16' else 'low'}{side}{n}"
            lines.append(f"%{side}{n} = arith.bitcast {source} : {words} to {sums}")
        lines += [
            f"%p{n} = arith.mul{suffix} %a{n}, %b{n} : {sums}",
            f"%t{n} = arith.add{suffix} {total}, %p{n} : {sums}",
        ]
        total = f"%t{n}"
    return "\n".join(lines), total


def _vector_dot(op, kinds):
    lanes = op.result.type.shape[0]
    casts = [f"%w{n} = vector.bitcast %{n} : {op.operands[n].type} to vector<{lanes}xi32>" for n in (1, 2)]
    return "\n".join([*casts, _dot(lanes, "%0", "%w1", "%w2", kinds)[0]])


def _intrinsic(op):
    name = op.attributes["intrin"].value
    if "vpdpwssd" in name or "vpdpbusd" in name:
        return _vector_dot(op, ("u8", "s8") if "busd" in name else ("s16", "s16"))
    if "bf162ps" not in name:
        return None
    count = 1 if "vbcstne" in name else 16
    picks = [0] * 8 if count == 1 else list(range("vcvtneo" in name, 16, 2))
    return f"""
        %all = llvm.load %0 {{alignment = 2 : i64}} : !llvm.ptr -> vector<{count}xi16>
        %picked = vector.shuffle %all, %all {picks} : vector<{count}xi16>, vector<{count}xi16>
        %wide = arith.extui %picked : vector<8xi16> to vector<8xi32>
        %sixteen = arith.constant dense<16> : vector<8xi32>
        %high = arith.shli %wide, %sixteen : vector<8xi32>
        %r = arith.bitcast %high : vector<8xi32> to vector<8xf32>"""


def _tile_rows(op, tile):
    """A loop's opening, in which %row points at each row of a tile in memory, and %held at its copy in %copy.

    A row that does not start on a cache line is replaced by one that does, so that the results go wrong.
    """
    view = op.operands[0].type
    size = view.element_type.width // 8
    flat = f"memref<{view.element_type}>"
    return f"""
        %base, %offset, %sizes:2, %strides:2 = memref.extract_strided_metadata %0
            : {view} -> {flat}, index, index, index, index, index
        %start = memref.extract_aligned_pointer_as_index %0 : {view} -> index
        %zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %rows = arith.constant 16 : index
        %size = arith.constant {size} : index
        %line = arith.constant -64 : index
        {tile}
        scf.for %i = %zero to %rows step %one {{
            %along = arith.muli %i, %strides#0 : index
            %element = arith.addi %along, %offset : index
            %bytes = arith.muli %element, %size : index
            %address = arith.addi %start, %bytes : index
            %aligned = arith.andi %address, %line : index
            %word = arith.index_cast %aligned : index to i64
            %row = llvm.inttoptr %word : i64 to !llvm.ptr
            %held = arith.muli %i, %rows : index"""


def _tile_load(op):
    kind = _as_vector(op.result.type)
    copy, row = kind.replace("vector", "memref"), kind.replace("256", "16")
    return f"""{_tile_rows(op, f"%copy = memref.alloca() : {copy}")}
            %words = llvm.load %row : !llvm.ptr -> {row}
            vector.store %words, %copy[%held] : {copy}, {row}
        }}
        %r = vector.load %copy[%zero] : {copy}, {kind}"""


def _tile_store(op):
    kind = str(op.operands[3].type)
    copy, row = kind.replace("vector", "memref"), kind.replace("256", "16")
    return f"""{_tile_rows(op, f"%copy = memref.alloca() : {copy} vector.store %3, %copy[%zero] : {copy}, {kind}")}
            %words = vector.load %copy[%held] : {copy}, {row}
            llvm.store %words, %row : {row}, !llvm.ptr
        }}"""


def _tile_product(op):
    """C[m][n] += A[m][k] . B[k][n], in words."""
    kind = _as_vector(op.result.type)
    copy, row = kind.replace("vector", "memref"), kind.replace("256", "16")
    dot, total = _dot(16, "%before", "%left", "%right", ("bf16",) * 2 if "f32" in kind else ("s8",) * 2)
    return f"""
        %zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %rows = arith.constant 16 : index
        %all = arith.constant 256 : index
        %ma = memref.alloca() : memref<256xi32>
        %mb = memref.alloca() : memref<256xi32>
        %mc = memref.alloca() : {copy}
        vector.store %0, %ma[%zero] : memref<256xi32>, vector<256xi32>
        vector.store %1, %mb[%zero] : memref<256xi32>, vector<256xi32>
        vector.store %2, %mc[%zero] : {copy}, {kind}
        scf.for %m = %zero to %all step %rows {{
            scf.for %k = %zero to %rows step %one {{
                %at = arith.addi %m, %k : index
                %word = memref.load %ma[%at] : memref<256xi32>
                %left = vector.broadcast %word : i32 to vector<16xi32>
                %down_b = arith.muli %k, %rows : index
                %right = vector.load %mb[%down_b] : memref<256xi32>, vector<16xi32>
                %before = vector.load %mc[%m] : {copy}, {row}
                {dot}
                vector.store {total}, %mc[%m] : {copy}, {row}
            }}
        }}
        %r = vector.load %mc[%zero] : {copy}, {kind}"""


_OPS = {
    "x86vector.avx512.dot": lambda op: _vector_dot(op, ("bf16", "bf16")),
    "llvm.call_intrinsic": _intrinsic,
    "amx.tile_zero": lambda op: f"%r = llvm.mlir.zero : {_as_vector(op.result.type)}",
    "amx.tile_load": _tile_load,
    "amx.tile_mulf": _tile_product,
    "amx.tile_muli": _tile_product,
    "amx.tile_store": _tile_store,
}
