"""Random step graphs give the same values as programs on buffers, both simulated and under the native driver.

A kernel's outputs are digests of all its inputs, so any byte that is overwritten too early shows in the results. The
outcome of each condition and case index comes from a seeded stream.
"""

import ctypes
import hashlib
import itertools
import random

import numpy as np
import pytest
from mlir import ir

from emitters.ir.building import allocate
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.plan import KernelPlan
from emitters.ir.schedule import Storage
from emitters.values.builder.core import new_context
from fusion.native.arena import CALL_HOST
from fusion.native.driver import MAIN, emit_driver
from fusion.native.loading import compile_modules
from fusion.native.pointers import PointerBuilder, pointer_type
from fusion.options import Options
from fusion.planning.buffers import assign_buffers
from fusion.planning.kernels import SharedKernel
from fusion.planning.program import Adopt, Call, Copy, Foreign, MemorySpace, ProgramBuffer, Switch, While, walk
from fusion.planning.steps import Block, Control, Launch, View
from hlo import ops
from hlo.dtypes import PRED, S32, S64, U8, U32
from hlo.ir import Computation, Instruction
from hlo.shape import Shape


@pytest.fixture(autouse=True)
def loops_of_unknown_length(monkeypatch):
    """These loops are made of steps alone, with no HLO to count their trips on."""
    monkeypatch.setattr("fusion.planning.buffers.constant_trips", lambda _: None)


SHAPES = [Shape(U32, (n,)) for n in (0, 1, 100, 100, 100, 300)] + [Shape(U8, (400,))]


class Graph:
    def __init__(self, seed):
        self.random, self.names = random.Random(seed), itertools.count()

    def value(self, shape):
        return Instruction("abs", shape, name=f"v{next(self.names)}")

    def pick(self, values, shape=None):
        """Mostly a recent value, so that the older ones die."""
        fitting = [value for value in values if shape is None or value.shape.bytes == shape.bytes]
        if not fitting or self.random.random() < 0.05:
            shape = shape or self.random.choice(SHAPES)
            return ops.constant(np.frombuffer(self.random.randbytes(shape.bytes), shape.dtype.numpy))
        return self.random.choice(fitting[-4:] if self.random.random() < 0.6 else fitting)

    def launch(self, values, shapes=None):
        rng = self.random
        inputs = tuple(dict.fromkeys(self.pick(values) for _ in range(rng.randint(0, 3))))
        pool = SHAPES + [value.shape for value in inputs] * 4
        outputs = tuple(self.value(s) for s in shapes or rng.choices(pool, k=rng.randint(1, 2)))
        pairs = [(o, i) for o, a in enumerate(outputs) for i, b in enumerate(inputs) if a.shape == b.shape]
        aliases = dict([rng.choice(pairs)]) if pairs and rng.random() < 0.3 else {}
        may_alias = tuple(pair for pair in pairs if rng.random() < 0.7)
        temporaries = [self.value(shape) for shape in rng.choices(SHAPES, k=rng.random() < 0.2)]
        plan = KernelPlan(
            Fusion(outputs[0].name, (Stage(outputs, inputs),), outputs),
            outputs[0],
            allocate(Storage.ARENA, temporaries),
            "",
            aliases,
        )
        vars(plan)["may_alias"] = may_alias
        return Launch(plan)

    def control(self, opcode, operands, shapes, blocks=()):
        results = tuple(self.value(shape) if self.random.random() < 0.85 else None for shape in shapes)
        return Control(Instruction(opcode, shapes, operands, name=f"c{next(self.names)}"), results, tuple(blocks))

    def steps(self, values, depth):
        rng, kind = self.random, self.random.random()
        operands = [self.pick(values) for _ in range(rng.randint(1, 5))]
        shapes = [operand.shape for operand in operands]
        if kind < 0.2 and depth:
            condition = self.block(shapes, [Shape(PRED)], depth - 1, 1)
            return [self.control("while", operands, shapes, [condition, self.block(shapes, shapes, depth - 1, 4)])]
        if kind < 0.35 and depth:
            index, results = self.launch(values, [Shape(S32)]), rng.choices(shapes, k=rng.randint(1, 3))
            branches = [self.block(shapes, results, depth - 1, 3) for _ in range(rng.randint(1, 3))]
            return [index, self.control("case", [*index.plan.fusion.outputs, *operands], results, branches)]
        if kind < 0.42:
            return [self.control("custom_call", operands, rng.choices(SHAPES, k=rng.randint(0, 2)))]
        return [View(self.value(shapes[0]), operands[0]) if kind < 0.5 else self.launch(values)]

    def block(self, parameter_shapes, root_shapes, depth, length):
        parameters = tuple(ops.parameter(number, shape) for number, shape in enumerate(parameter_shapes))
        values, steps = list(parameters), []
        for _ in range(self.random.randint(0, length)):
            steps += self.steps(values, depth)
            values += [value for value in defined_by(steps[-1]) if value is not None]
        roots = []
        for number, shape in enumerate(root_shapes):
            if shape.dtype is PRED or self.random.random() < 0.3:
                steps.append(self.launch(values, [shape]))
                roots += steps[-1].plan.fusion.outputs
            elif root_shapes is parameter_shapes and self.random.random() < 0.2:
                roots.append(parameters[number])
            else:
                roots.append(self.pick(values + roots, shape))
        return Block(Computation("block", parameters, tuple(roots)), tuple(steps))

    def module(self):
        rng = self.random
        parameters, results = (rng.choices(SHAPES, k=rng.randint(1, 4)) for _ in range(2))
        donated = {}
        for (r, a), (p, b) in itertools.product(enumerate(results), enumerate(parameters)):
            if a == b and p not in donated.values() and rng.random() < 0.5:
                donated[r] = p
        return self.block(parameters, results, 3, 8), donated, [rng.randbytes(shape.bytes) for shape in parameters]


def defined_by(step):
    if isinstance(step, View):
        return [step.result]
    return step.plan.fusion.outputs if isinstance(step, Launch) else step.results


class World:
    """What kernels and foreign calls compute. `trace` has every one that ran, with its inputs."""

    def __init__(self, seed):
        self.random, self.trace = random.Random(seed), []

    def compute(self, name, inputs, shapes):
        digest = hashlib.shake_128(name.encode() + b"".join(inputs))
        if name.startswith("c") or any(shape.bytes for shape in shapes):
            self.trace.append((name, digest.digest(8)))
        if [shape.dtype for shape in shapes] == [PRED]:
            return [bytes([self.random.random() < 0.65 and len(self.trace) < 200])]
        if [shape.dtype for shape in shapes] == [S32]:
            return [np.int32(self.random.choice([0, 0, 1, 1, 2, -1, 7])).tobytes()]
        return [digest.digest(shape.bytes + number)[number:] for number, shape in enumerate(shapes)]


def evaluate(block, arguments, world):
    values = dict(zip(block.computation.parameters, arguments, strict=True))

    def read(operands):
        return [values[value] if value in values else value["value"].array.tobytes() for value in operands]

    for step in block.steps:
        if isinstance(step, View):
            results = read([step.source])
        elif isinstance(step, Launch):
            fusion = step.plan.fusion
            results = world.compute(fusion.name, read(fusion.inputs), [output.shape for output in fusion.outputs])
        elif step.instruction.opcode == "while":
            results = read(step.instruction.operands)
            while evaluate(step.blocks[0], results, world) != [b"\0"]:
                results = evaluate(step.blocks[1], results, world)
        elif step.instruction.opcode == "case":
            index, *operands = read(step.instruction.operands)
            branch = min(int.from_bytes(index, "little"), len(step.blocks) - 1)
            results = evaluate(step.blocks[branch], operands, world)
        else:
            results = world.compute(step.instruction.name, read(step.instruction.operands), step.instruction.shapes)
        values.update(zip(defined_by(step), results, strict=True))
    return read(block.computation.roots)


class Machine:
    """Real memory for a program, with kernels that check their contract."""

    def __init__(self, program, block, donated, arguments, world):
        self.program, self.world, self.memory, self.read_only = program, world, [], []
        self.table = [self.allocate(a, writable=n in donated.values()) for n, a in enumerate(arguments)]
        self.sizes = [root.shape.bytes for root in block.computation.roots]
        for number, size in enumerate(self.sizes):
            self.table.append(self.table[donated[number]] if number in donated else self.allocate(b"?" * size))
        self.arena = self.allocate(b"?" * (64 + program.arena_bytes)) + 64  # after the header of a workspace
        self.pool = self.allocate(program.pool_bytes(), writable=False)
        self.addresses = {}
        for buffer, place in program.places.items():
            if place.within is MemorySpace.STACK:
                self.addresses[buffer] = self.allocate(b"?" * buffer.bytes)
            elif place.within is MemorySpace.GLOBAL:
                self.addresses[buffer] = self.allocate(program.globals[place.position].array.tobytes(), writable=False)

    def allocate(self, data, writable=True):
        memory = ctypes.create_string_buffer(len(data) + 128)
        address = ctypes.addressof(memory) + 63 & -64
        ctypes.memmove(address, data, len(data))
        self.memory.append(memory)
        self.read_only.append((address + len(data), bytes(64)))
        if not writable:
            self.read_only.append((address, data))
        return address

    def results(self):
        assert all(ctypes.string_at(address, len(data)) == data for address, data in self.read_only)
        return [ctypes.string_at(a, size) for a, size in zip(self.table[-len(self.sizes) :], self.sizes, strict=True)]

    def compute(self, name, buffers, addresses, inputs, outputs, shapes):
        ranges = [(address, address + buffer.bytes) for address, buffer in zip(addresses, buffers, strict=True)]
        written = {*outputs, *range(inputs, len(buffers))}
        for a, b in itertools.permutations(range(len(buffers)), 2):
            assert a not in written or max(ranges[a][0], ranges[b][0]) >= min(ranges[a][1], ranges[b][1])
        results = self.world.compute(name, [ctypes.string_at(low, high - low) for low, high in ranges[:inputs]], shapes)
        for number in written:
            ctypes.memset(addresses[number], 0xEE, buffers[number].bytes)
        for number, data in zip(outputs, results, strict=True):
            ctypes.memmove(addresses[number], data, len(data))

    def kernel(self, call, addresses):
        fusion, fresh = call.plan.fusion, itertools.count(len(call.plan.fusion.inputs))
        outputs = [call.plan.aliases[n] if n in call.plan.aliases else next(fresh) for n in range(len(fusion.outputs))]
        shapes = [output.shape for output in fusion.outputs]
        self.compute(fusion.name, call.arguments, addresses, len(fusion.inputs), outputs, shapes)

    def foreign(self, site, addresses):
        instruction, buffers = self.program.foreign_sites[site.site], site.operands + site.results
        outputs = range(len(site.operands), len(buffers))
        self.compute(instruction.name, buffers, addresses, len(site.operands), outputs, instruction.shapes)

    def address(self, buffer):
        if buffer in self.addresses:
            return self.addresses[buffer]
        place = self.program.places[buffer]
        if isinstance(place.within, ProgramBuffer):
            assert place.position + buffer.bytes <= place.within.bytes
            return self.address(place.within) + place.position
        if place.within is MemorySpace.TABLE:
            return self.table[place.position]
        return (self.arena if place.within is MemorySpace.ARENA else self.pool) + place.position

    def read(self, buffer):
        return ctypes.string_at(self.address(buffer), buffer.bytes)

    def simulate(self, operations):
        for operation in operations:
            match operation:
                case Call():
                    self.kernel(operation, [self.address(buffer) for buffer in operation.arguments])
                case Foreign(_, operands, results):
                    self.foreign(operation, [self.address(buffer) for buffer in operands + results])
                case Copy(target, source):
                    assert abs(self.address(target) - self.address(source)) >= target.bytes == source.bytes
                    ctypes.memmove(self.address(target), self.address(source), target.bytes)
                case Adopt(target, source):
                    assert self.address(target) == self.address(source)
                case Switch(index, branches):
                    self.simulate(branches[min(int.from_bytes(self.read(index), "little"), len(branches) - 1)])
                case While():
                    self.loop(operation)

    def loop(self, loop):
        outer = self.addresses
        self.simulate(loop.condition)
        while self.read(loop.predicate) != b"\0":
            self.simulate(loop.body)
            rotated = {c[n - 1]: self.address(buffer) for c in loop.cycles for n, buffer in enumerate(c)}
            self.addresses = outer | rotated
            self.simulate(loop.condition)
        contents = {buffer: self.read(buffer) for buffer in loop.restored}
        self.addresses = outer
        for buffer in itertools.chain(*loop.cycles):
            ctypes.memmove(self.address(buffer), contents.get(buffer, b"!" * buffer.bytes), buffer.bytes)

    def run_natively(self):
        """Each kernel is a function that passes its pointers back to Python."""
        calls = [call for call in walk(self.program.operations) if isinstance(call, Call)]
        sites = {site.site: site for site in walk(self.program.operations) if isinstance(site, Foreign)}
        kernels = [SharedKernel("", f"k{n}", (call,), (1,) * len(call.arguments)) for n, call in enumerate(calls)]
        word, config = ctypes.c_void_p, Options.resolve().config()

        @ctypes.CFUNCTYPE(ctypes.c_int32, word, ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t))
        def host(_, site, table):
            self.foreign(sites[site], table[: len(sites[site].operands + sites[site].results)])
            return 0

        stubs = [
            ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * len(call.arguments))(lambda *a, call=call: self.kernel(call, a))
            for call in calls
        ]
        with new_context(), ir.Location.unknown():
            module = ir.Module.create()
            for kernel, stub in zip(kernels, stubs, strict=True):
                builder = PointerBuilder(module, kernel.symbol, [pointer_type()] * len(kernel.alignments), config)
                address = builder.constant(ctypes.cast(stub, word).value, S64).raw
                builder.call(builder.op("llvm.inttoptr", [address], [pointer_type()]).result, builder.arguments)
                builder.finish()
            library = compile_modules([module, *emit_driver(self.program, kernels, config)], config)
        main = ctypes.CFUNCTYPE(ctypes.c_int32, word, word, word, word)(library.address(MAIN))
        word.from_address(self.arena + CALL_HOST).value = ctypes.cast(host, word).value
        assert main((word * len(self.table))(*self.table), self.arena, self.pool, None) == 0


def check(seed, native):
    block, donated, arguments = Graph(seed).module()
    expected, world = World(seed), World(seed)
    results = evaluate(block, arguments, expected)
    program = assign_buffers(block, donated)
    machine = Machine(program, block, donated, arguments, world)
    machine.run_natively() if native else machine.simulate(program.operations)
    assert world.trace == expected.trace, f"seed {seed}\n{program}"
    assert machine.results() == results, f"seed {seed}\n{program}"


def test_simulated_programs_compute_what_their_steps_do():
    for seed in range(500):
        check(seed, native=False)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_the_native_driver_computes_what_the_steps_do():
    for seed in range(30):
        check(seed, native=True)
