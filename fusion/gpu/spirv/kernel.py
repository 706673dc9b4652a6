"""One `gpu.func` as a SPIR-V entry point. A vector is a list of scalars, and a carried value is a variable."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from mlir import ir

from emitters.gpu.scatter import ATOMIC_KINDS
from emitters.values.builder import marks
from fusion.gpu.outlining import Prototype, descendants
from fusion.gpu.spirv.arithmetic import Arithmetic
from fusion.gpu.spirv.module import BOOL, I32, I64, STORAGE, ModuleWriter, Scalar, encode, text_words
from hlo.errors import UnsupportedError

_COMPUTE, _ALIGNED = 5, 2
_LOCAL_SIZE, _KEEP_SPECIAL_VALUES, _ROUND_TO_EVEN = 17, 4461, 4462
_BUILT_INS = {"gpu.block_id": 26, "gpu.thread_id": 27}
_SUBGROUP_SIZE, _SUBGROUP_ID, _SUBGROUP_LANE = 36, 40, 41
_DEVICE, _WORKGROUP, _SUBGROUP = 1, 2, 3
_ORDER_WORKGROUP_MEMORY = 0x108
_ATOMICS = {
    "addi": "IAdd", "andi": "And", "ori": "Or", "maxs": "SMax", "maxu": "UMax", "mins": "SMin", "minu": "UMin",
}  # fmt: skip
_LONGEST_WHILE = 70  # elemental code loops once for each bit of an exponent at most
_GLOBAL = "PhysicalStorageBuffer"


class _Array(NamedTuple):
    """`base` is an address in global memory, and a variable in any other."""

    storage: str
    base: int
    element: Scalar


def _scalar(kind: ir.Type) -> Scalar:
    kind = kind.element_type if isinstance(kind, ir.ShapedType) else kind
    if isinstance(kind, ir.IndexType):
        return I64
    return Scalar(not isinstance(kind, ir.IntegerType), kind.width)


def _lanes(kind: ir.Type) -> int:
    return kind.shape[0] if isinstance(kind, ir.VectorType) else 1


def _bits(attribute: ir.Attribute, kind: ir.Type) -> list[int]:
    """The bit pattern of each element of a constant."""
    scalar = _scalar(kind)
    if isinstance(attribute, ir.DenseElementsAttr):
        count = kind.shape[0]
        if attribute.is_splat:
            return _bits(attribute.get_splat_value(), kind.element_type) * count
        if scalar == BOOL:
            return [int(attribute[k]) for k in range(count)]
        return np.array(attribute).view(f"u{scalar.bytes}").tolist()
    if not scalar.is_float:
        return [int(attribute.value)]
    if (text := str(attribute)).startswith("0x"):  # a Python float would not keep a NaN's payload
        return [int(text.split()[0], 16)]
    return [int(np.array(attribute.value, f"f{scalar.bytes}").view(f"u{scalar.bytes}"))]


class KernelWriter(Arithmetic):
    def __init__(self, module: ModuleWriter, tables: Mapping[str, ir.Operation]) -> None:
        super().__init__(module)
        self.tables = tables
        self.values: dict[ir.Value, list[int]] = {}
        self.arrays: dict[ir.Value, _Array] = {}
        self.known: dict[ir.Value, int] = {}
        self.locals: list[int] = []
        self.interface: dict[object, int] = {}
        self.iterations, self.repeats = 0, 1
        self.shuffles = False

    def write(self, function: ir.Operation, prototype: Prototype) -> dict[str, int]:
        """The result has the most loop `iterations` that one thread makes, and whether the kernel `shuffles`."""
        module, block = self.module, function.regions[0].blocks[0]
        self.shuffles = any(op.name == "gpu.shuffle" for op in descendants(function))
        pushed = self._global("arguments", "PushConstant", module.address_block())
        slot = self.typed("AccessChain", module.pointer("PushConstant", module.type(I64)), pushed, self._word(0))
        table = _Array(_GLOBAL, self.op("Load", I64, slot), I64)
        self.unseen_zero = self.op("BitwiseAnd", I64, table.base, module.constant(I64, 1))
        for number, argument in enumerate(block.arguments):
            element = _scalar(argument.type)
            if number < len(prototype.arguments):
                self.arrays[argument] = _Array(_GLOBAL, self._load(table, module.constant(I64, number), 1)[0], element)
            else:
                variable = self._global(argument, "Workgroup", module.array(element, argument.type.shape[0]))
                self.arrays[argument] = _Array("Workgroup", variable, element)
        self._block(block)
        self.finish(prototype.symbol, prototype.threads)
        return {"iterations": self.iterations, "shuffles": self.shuffles}

    def finish(self, symbol: str, threads: int) -> None:
        module = self.module
        void, entry = module.declare_type("TypeVoid"), module.new_id()
        module.functions += encode("Function", void, entry, 0, module.declare_type("TypeFunction", void))
        module.functions += [*encode("Label", module.new_id()), *self.locals, *self.code]
        module.functions += [*encode("Return"), *encode("FunctionEnd")]
        name = text_words(symbol)
        module.entry_points += encode("EntryPoint", _COMPUTE, entry, *name, *self.interface.values())
        module.modes += encode("ExecutionMode", entry, _LOCAL_SIZE, threads, 1, 1)
        for width in sorted(self.float_widths):
            module.capabilities |= {"SignedZeroInfNanPreserve", "RoundingModeRTE"}
            for mode in (_KEEP_SPECIAL_VALUES, _ROUND_TO_EVEN):
                module.modes += encode("ExecutionMode", entry, mode, width)

    def _block(self, block: ir.Block, arguments: Sequence[list[int]] = ()) -> list[list[int]]:
        """The result is the operands of its terminator."""
        self.values.update(zip(block.arguments, arguments, strict=False))
        *ops, last = (op.operation for op in block.operations)
        for op in ops:
            self.values.update(zip(op.results, self._operation(op), strict=False))
        return [self.values[operand] for operand in last.operands]

    def _operation(self, op: ir.Operation) -> list[list[int]]:
        dialect, x = op.name.partition(".")[0], [self.values.get(operand, []) for operand in op.operands]
        if op.name == "arith.constant":
            bits = _bits(op.attributes["value"], op.result.type)
            self.known[op.result] = bits[0]
            return [[self._constant(_scalar(op.result.type), each) for each in bits]]
        if dialect in ("arith", "math"):
            result, source = _scalar(op.result.type), _scalar(op.operands[len(x) - 1].type)
            return [[self.lane(op, result, source, *lane) for lane in zip(*x, strict=True)]]
        if dialect == "scf":
            return self._control(op, x)
        if dialect == "gpu":
            return self._gpu(op, x)
        if dialect == "memref" or op.name in ("vector.load", "vector.store"):
            return self._memory(op, x)
        return [self._vector(op, x)]

    def _constant(self, scalar: Scalar, bits: int) -> int:
        """Lavapipe folds x + 0, x * 0 and 0 / x whatever it is told, so a float zero is made where it cannot see."""
        if scalar.is_float and not bits:
            return self.op("Bitcast", scalar, self.resize(self.unseen_zero, I64, scalar.integer))
        return self.module.constant(scalar, bits)

    def _vector(self, op: ir.Operation, x: list[list[int]]) -> list[int]:
        scalar = _scalar(op.result.type)
        match op.name:
            case "vector.broadcast":
                return x[0] * _lanes(op.result.type)
            case "vector.from_elements":
                return [each for (each,) in x]
            case "vector.shuffle":
                return [(x[0] + x[1])[max(pick, 0)] for pick in op.attributes["mask"]]
            case "vector.extract" if len(x) == 1:
                return [x[0][op.attributes["static_position"][0]]]
            case "vector.extract":
                found = x[0][0]
                for number, each in enumerate(x[0]):
                    chosen = self.op("IEqual", BOOL, x[1][0], self.module.constant(I64, number))
                    found = self.op("Select", scalar, chosen, each, found)
                return [found]
            case "vector.reduction" if scalar == BOOL and "<or>" in str(op.attributes["kind"]):
                found = x[0][0]
                for each in x[0][1:]:
                    found = self.op("LogicalOr", BOOL, found, each)
                return [found]
        raise UnsupportedError(f"{op.name} has no translation to SPIR-V")

    def _gpu(self, op: ir.Operation, x: list[list[int]]) -> list[list[int]]:
        module = self.module
        if op.name == "gpu.barrier":
            self.code += encode("ControlBarrier", *map(self._word, (_WORKGROUP, _WORKGROUP, _ORDER_WORKGROUP_MEMORY)))
            return []
        if op.name == "gpu.shuffle":
            module.capabilities.add("GroupNonUniformShuffle")
            return [[self.op("GroupNonUniformShuffleXor", I32, self._word(_SUBGROUP), x[0][0], x[1][0])]]
        if op.name not in _BUILT_INS or not list(op.result.uses):  # outlining also asks for the sizes
            return []
        axis = "xyz".index(str(op.attributes["dimension"])[-2])
        if op.name == "gpu.thread_id" and self.shuffles and not axis:
            # Vulkan ties no local invocation to a lane, so threads are numbered by subgroups, which must be full.
            size, subgroup, lane = map(self._built_in, (_SUBGROUP_SIZE, _SUBGROUP_ID, _SUBGROUP_LANE))
            number = self.op("IAdd", I32, self.op("IMul", I32, subgroup, size), lane)
        else:
            number = self.op("CompositeExtract", I32, self._built_in(_BUILT_INS[op.name], 3), axis)
        return [[self.op("UConvert", I64, number)]]

    def _built_in(self, number: int, lanes: int = 1) -> int:
        kind, key = self.module.type(I32, lanes), ("built-in", number)
        if key not in self.interface:
            self.module.decorate(self._global(key, "Input", kind), "BuiltIn", number)
        return self.typed("Load", kind, self.interface[key])

    # Memory

    def _memory(self, op: ir.Operation, x: list[list[int]]) -> list[list[int]]:
        module, name = self.module, op.name.partition(".")[2]
        if name == "load":
            return [self._load(self.arrays[op.operands[0]], x[1][0], _lanes(op.result.type))]
        if name == "store":
            self._store(self.arrays[op.operands[1]], x[2][0], x[0])
            return []
        if name == "generic_atomic_rmw":
            return [[self._compare_and_swap(self.arrays[op.operands[0]], x[1][0], op.regions[0].blocks[0])]]
        element = _scalar(op.result.type)
        if name == "atomic_rmw":
            opcode = "Atomic" + _ATOMICS[ATOMIC_KINDS[op.attributes["kind"].value]]
            pointer = self._pointer(self.arrays[op.operands[1]], x[2][0])
            return [[self._atomic(opcode, element, pointer, x[0][0])]]
        kind = module.array(element, op.result.type.shape[0])
        if name == "alloca":
            self.arrays[op.result] = _Array("Function", self._local(kind), element)
        elif name == "get_global":
            symbol = op.attributes["name"].value
            bits = _bits(self.tables[symbol].attributes["initial_value"], op.result.type)
            content = module.declare_constant("ConstantComposite", kind, *(module.constant(element, b) for b in bits))
            self.arrays[op.result] = _Array("Private", self._global(symbol, "Private", kind, content), element)
        else:
            raise UnsupportedError(f"{op.name} has no translation to SPIR-V")
        return []

    def _address(self, array: _Array, index: int) -> int:
        offset = self.op("IMul", I64, index, self.module.constant(I64, array.element.bytes))
        return self.op("IAdd", I64, array.base, offset)

    def _pointer(self, array: _Array, index: int, first: int = 0, lanes: int = 1) -> int:
        module = self.module
        kind = module.pointer(array.storage, module.type(array.element, lanes))
        index = self.op("IAdd", I64, index, module.constant(I64, first)) if first else index
        if array.storage != _GLOBAL:
            return self.typed("AccessChain", kind, array.base, self.op("UConvert", I32, index))
        if array.element.bits < 32:
            module.capabilities.add(f"StorageBuffer{array.element.bits}BitAccess")
        return self.typed("ConvertUToPtr", kind, self._address(array, index))

    def _access(self, array: _Array, lanes: int) -> tuple[int, tuple[int, ...]]:
        """The lanes of one access, and its operands. Only global memory can be seen as vectors."""
        width = min(lanes, 4)
        return (width, (_ALIGNED, width * array.element.bytes)) if array.storage == _GLOBAL else (1, ())

    def _load(self, array: _Array, index: int, lanes: int) -> list[int]:
        (width, aligned), found = self._access(array, lanes), []
        for first in range(0, lanes, width):
            pointer = self._pointer(array, index, first, width)
            run = self.typed("Load", self.module.type(array.element, width), pointer, *aligned)
            found += [self.op("CompositeExtract", array.element, run, k) for k in range(width)] if width > 1 else [run]
        return found

    def _store(self, array: _Array, index: int, values: list[int]) -> None:
        width, aligned = self._access(array, len(values))
        for first in range(0, len(values), width):
            run, kind = values[first : first + width], self.module.type(array.element, width)
            value = self.typed("CompositeConstruct", kind, *run) if width > 1 else run[0]
            pointer = self._pointer(array, index, first, width)
            self.code += encode("Store", pointer, value, *aligned)

    def _atomic(self, name: str, word: Scalar, pointer: int, *operands: int) -> int:
        if word == I64:
            self.module.capabilities.add("Int64Atomics")
        return self.op(name, word, pointer, self._word(_DEVICE), self._word(0), *operands)

    def _compare_and_swap(self, array: _Array, index: int, body: ir.Block) -> int:
        """An element narrower than 32 bits is swapped with its neighbours in the word."""
        op, constant, element = self.op, self.module.constant, array.element
        word, address = I64 if element == I64 else I32, self._address(array, index)
        start = op("BitwiseAnd", I64, address, constant(I64, -word.bytes))
        shift = op("IMul", I32, op("UConvert", I32, op("ISub", I64, address, start)), self._word(8))
        pointer = self.typed("ConvertUToPtr", self.module.pointer(_GLOBAL, self.module.type(word)), start)
        expected = self._local(self.module.type(word))
        self._assign([expected], [self._atomic("AtomicLoad", word, pointer)])

        def field(bits: int) -> int:
            return self.resize(op("ShiftRightLogical", word, bits, shift), word, element)

        def attempt() -> int:
            before = op("Load", word, expected)
            ((new,),) = self._block(body, [[old := field(before)]])
            change = op(
                "ShiftLeftLogical", word, self.resize(op("BitwiseXor", element, old, new), element, word), shift
            )
            after = op("BitwiseXor", word, before, change)
            seen = self._atomic("AtomicCompareExchange", word, pointer, self._word(0), after, before)
            self._assign([expected], [seen])
            return op("INotEqual", BOOL, seen, before)

        self._loop(_LONGEST_WHILE, attempt, lambda: None)
        return field(op("Load", word, expected))

    def _global(self, key: object, storage: str, pointee: int, *initializer: int) -> int:
        if key not in self.interface:
            self.interface[key] = self.module.variable(storage, pointee, *initializer)
        return self.interface[key]

    def _local(self, pointee: int) -> int:
        kind, variable = self.module.pointer("Function", pointee), self.module.new_id()
        self.locals += encode("Variable", kind, variable, STORAGE["Function"])
        return variable

    def _word(self, number: int) -> int:
        return self.module.constant(I32, number)

    # Control flow

    def _control(self, op: ir.Operation, x: list[list[int]]) -> list[list[int]]:
        kinds = [result.type for result in op.results]
        kinds = [op.operands[0].type, *kinds] if op.name == "scf.for" else kinds
        variables = [[self._local(self.module.type(_scalar(kind))) for _ in range(_lanes(kind))] for kind in kinds]
        blocks = [block for region in op.regions for block in region.blocks]

        def read() -> list[list[int]]:
            return [[self.op("Load", _scalar(k), v) for v in each] for k, each in zip(kinds, variables, strict=True)]

        def write(values: Sequence[list[int]]) -> None:
            for each, value in zip(variables, values, strict=True):
                self._assign(each, value)

        def step() -> None:
            counter, *carried = read()
            write([[self.op("IAdd", I64, counter[0], x[2][0])], *self._block(blocks[0], [counter, *carried])])

        def condition() -> int:
            (proceed,), *passed = self._block(blocks[0], read())
            write(passed)
            return proceed

        if op.name == "scf.if":
            labels, merge = [self.module.new_id() for _ in blocks], self.module.new_id()
            self.code += encode("SelectionMerge", merge, 0)
            self.code += encode("BranchConditional", x[0][0], *[*labels, merge][:2])
            for label, block in zip(labels, blocks, strict=True):
                self.code += encode("Label", label)
                write(self._block(block))
                self.code += encode("Branch", merge)
            self.code += encode("Label", merge)
        elif op.name == "scf.for":
            write([x[0], *x[3:]])
            bounds = [self.known.get(operand) for operand in list(op.operands)[:3]]
            trips = op.attributes[marks.TRIPS].value if None in bounds else len(range(*cast(list[int], bounds)))
            self._loop(trips, lambda: self.op("SLessThan", BOOL, self.op("Load", I64, variables[0][0]), x[1][0]), step)
            return read()[1:]
        else:
            write(x)
            trips = op.attributes[marks.TRIPS].value if marks.TRIPS in op.attributes else _LONGEST_WHILE
            self._loop(trips, condition, lambda: write(self._block(blocks[1], read())))
        return read()

    def _loop(self, trips: int, condition: Callable[[], int], body: Callable[[], None]) -> None:
        header, test, inside, again, merge = (self.module.new_id() for _ in range(5))
        outer, self.repeats = self.repeats, self.repeats * (trips + 1)
        self.iterations += self.repeats
        self.code += [*encode("Branch", header), *encode("Label", header), *encode("LoopMerge", merge, again, 0)]
        self.code += [*encode("Branch", test), *encode("Label", test)]
        proceed = condition()
        self.code += [*encode("BranchConditional", proceed, inside, merge), *encode("Label", inside)]
        body()
        self.code += [*encode("Branch", again), *encode("Label", again), *encode("Branch", header)]
        self.code += encode("Label", merge)
        self.repeats = outer

    def _assign(self, variables: Sequence[int], values: Sequence[int]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.code += encode("Store", variable, value)
