"""Lowers a fork and its join to one call of the thread pool.

The body of the `async.execute` is outlined as a task. It takes a table, the virtual thread's number, and then those of
the kernel's arguments that it uses, with their attributes. The table has their addresses, and the pool passes the first
few on. A task that uses more is called through an entry that unpacks the rest.
"""

from __future__ import annotations

from mlir import ir

from emitters.cpu.passes.virtual_threads import THREADS
from emitters.ir.target import CACHE_LINE
from emitters.values.builder.editing import Cursor, body_of, constant_value, find_ops, i64
from hlo.errors import FusionError

# `void (ptr task, ptr table, i64 count, i64 threads)`. For each n below `count` it runs
# `task(table, n, table[0], ..., table[PASSED_WORDS - 1])`, of which a task may declare any first few.
FORK_JOIN = "fusion_fork_join"
PASSED_WORDS = CACHE_LINE // 8

# What a task may use from around it, besides arguments: it computes these again for itself.
_PURE = ("arith.", "math.", "memref.get_global", "vector.broadcast", "vector.shuffle", "vector.from_elements")


def lower_to_pool_calls(module: ir.Module) -> None:
    groups = [group for group in find_ops(module, "async.create_group") if THREADS in group.attributes]
    if groups and FORK_JOIN not in ir.SymbolTable(module.operation):
        pointer, word = ir.Type.parse("!llvm.ptr"), ir.IntegerType.get_signless(64)
        _function(Cursor(ir.InsertionPoint(module.body)), FORK_JOIN, [pointer, pointer, word, word])
    for number, group in enumerate(groups):
        kernel = group.parent.operation
        if kernel.name != "func.func":
            raise FusionError("a loop over work groups must lie directly in its kernel")
        users = {use.owner.operation.name: use.owner.operation for use in group.result.uses}
        spawn = users["async.add_to_group"].parent.operation
        name = f"{kernel.attributes['sym_name'].value}.task{number}"
        task, buffers = _outline(kernel, spawn, name)
        _call_pool(kernel, group, task if len(buffers) <= PASSED_WORDS else _entry(task, name + ".entry"), buffers)
        for op in (users["async.await_all"], spawn, group):
            op.erase()


def _function(at: Cursor, name: str, arguments: list[ir.Type]) -> ir.Operation:
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(arguments, [])),
        "sym_visibility": ir.StringAttr.get("private"),
    }
    return at.op("func.func", [], [], attributes, 1)


def _outline(kernel: ir.Operation, spawn: ir.Operation, name: str) -> tuple[ir.Operation, list[ir.Value]]:
    """The task, and the kernel's arguments that it takes.

    Copying the whole kernel and pruning the copy is much faster from Python than remapping each use.
    """
    position = [op.operation for op in body_of(kernel).operations].index(spawn)
    copy = kernel.clone(ir.InsertionPoint(kernel)).operation
    block = body_of(copy)
    *ops, end = (op.operation for op in block.operations)
    loop = body_of(ops[position])
    for op in list(body_of(loop.operations[0].operation).operations)[:-1]:
        op.move_before(end)
    arguments, location = list(block.arguments), ir.Location.unknown()
    block.add_argument(ir.Type.parse("!llvm.ptr"), location)
    loop.arguments[0].replace_all_uses_with(block.add_argument(ir.IndexType.get(), location))
    for op in reversed(ops):
        if not any(map(_is_used, op.results)):
            op.erase()
        elif not op.name.startswith(_PURE):
            raise FusionError(f"the work groups of {name} use the result of {op.name} from outside their loop")
    used = [number for number, argument in enumerate(arguments) if _is_used(argument)]
    for number in used:
        arguments[number].replace_all_uses_with(block.add_argument(arguments[number].type, location))
    for number in reversed(range(len(arguments))):
        block.erase_argument(number)

    task = _function(Cursor(ir.InsertionPoint(kernel)), name, [argument.type for argument in block.arguments])
    if "arg_attrs" in kernel.attributes:
        promises = kernel.attributes["arg_attrs"]
        task.attributes["arg_attrs"] = ir.ArrayAttr.get([*[ir.DictAttr.get({})] * 2, *(promises[n] for n in used)])
    block.append_to(task.regions[0])
    copy.erase()
    return task, [body_of(kernel).arguments[number] for number in used]


def _is_used(value: ir.Value) -> bool:
    return any(True for _ in value.uses)


def _entry(task: ir.Operation, name: str) -> ir.Operation:
    pointer, word = ir.Type.parse("!llvm.ptr"), ir.IntegerType.get_signless(64)
    outside = Cursor(ir.InsertionPoint(task))
    entry = _function(outside, name, [pointer, word])
    at, (table, thread) = outside.enter(entry, [pointer, word])
    count = len(body_of(task).arguments) - 2
    buffers = [at.op("llvm.load", [_element(at, table, number)], [pointer]).result for number in range(count)]
    # Bare pointers are the task's memrefs once it is lowered, and only an indirect call may say so before then.
    operands = [_address_of(at, task), table, thread, *buffers]
    segments = {
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
    }
    at.op("llvm.call", operands, [], segments)
    at.op("func.return")
    return entry


def _call_pool(kernel: ir.Operation, group: ir.Operation, task: ir.Operation, buffers: list[ir.Value]) -> None:
    pointer, word = ir.Type.parse("!llvm.ptr"), ir.IntegerType.get_signless(64)
    top = Cursor(ir.InsertionPoint.at_block_begin(body_of(kernel)))
    # Workers read the table, so it shares no cache line with the rest of the caller's stack.
    size = top.constant(PASSED_WORDS * max(1, -(-len(buffers) // PASSED_WORDS)), word)
    attributes = {"elem_type": ir.TypeAttr.get(pointer), "alignment": i64(CACHE_LINE)}
    table = top.op("llvm.alloca", [size], [pointer], attributes).result
    at = Cursor(ir.InsertionPoint(group))
    for number, buffer in enumerate(buffers):
        index = at.op("memref.extract_aligned_pointer_as_index", [buffer], [ir.IndexType.get()]).result
        at.op("llvm.store", [at.op("arith.index_cast", [index], [word]).result, _element(at, table, number)])
    counts = [at.constant(n, word) for n in (constant_value(group.operands[0]), group.attributes[THREADS].value)]
    at.op("func.call", [_address_of(at, task), table, *counts], [], {"callee": ir.FlatSymbolRefAttr.get(FORK_JOIN)})


def _element(at: Cursor, table: ir.Value, number: int) -> ir.Value:
    attributes = {"rawConstantIndices": ir.DenseI32ArrayAttr.get([number]), "elem_type": ir.TypeAttr.get(table.type)}
    return at.op("llvm.getelementptr", [table], [table.type], attributes).result


def _address_of(at: Cursor, function: ir.Operation) -> ir.Value:
    symbol = {"value": ir.FlatSymbolRefAttr.get(function.attributes["sym_name"].value)}
    constant = at.op("func.constant", [], [function.attributes["function_type"].value], symbol).result
    return at.op("builtin.unrealized_conversion_cast", [constant], [ir.Type.parse("!llvm.ptr")]).result
