"""The first stage of double buffering: a single-buffered tile loop becomes a software pipeline.

    for each tile: subview, alloc, copy in, compute, copy back

becomes, with a ping and a pong buffer for each alloc,

    if there is a tile: copy it to ping                       anchor "prefetch"
    for each tile, with a toggle:
      if toggle:                                              the ping half
        if there is a next tile: copy it to pong              anchor "prefetch"
        compute on ping                                       anchor "compute"
        copy ping back                                        anchor "write_back"
      else: the same, with ping and pong exchanged

Every copy still blocks, so the result is right as it stands. A loop of any other form is left alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from mlir import ir

from emitters.values.builder.editing import Cursor, body_of, find_ops
from emitters.values.builder.marks import TILE_LOOP
from emitters.values.builder.views import VIEWS, base_of
from hlo.frozen import frozen

ANCHOR = "fusion.anchor"
PREFETCH, COMPUTE, WRITE_BACK = "prefetch", "compute", "write_back"

_SPECULATABLE = ("arith.", "memref.load", *VIEWS)


@frozen
class _TileLoop:
    """The body's ops by their roles. `addresses` are all that the copies' operands are computed from."""

    loop: ir.Operation
    buffers: list[ir.Operation]
    addresses: list[ir.Operation]
    reads: list[ir.Operation]
    compute: list[ir.Operation]
    writes: list[ir.Operation]
    stack: list[ir.Operation]


def form_ping_pong(module: ir.Module) -> bool:
    """The result says whether there are any copies."""
    loops = dict.fromkeys(copy.parent.operation for copy in find_ops(module, "memref.copy"))
    for loop in loops:
        if match := _match(loop):
            _pipeline(match)
    return bool(loops)


def anchor_of(op: ir.Operation) -> str | None:
    return op.attributes[ANCHOR].value if ANCHOR in op.attributes else None


def _match(loop: ir.Operation) -> _TileLoop | None:
    if loop.name != "scf.for" or TILE_LOOP not in loop.attributes or len(loop.results):
        return None
    ops = [op.operation for op in body_of(loop).operations][:-1]
    buffers = [op for op in ops if op.name == "memref.alloc" and not len(op.operands)]
    stack = [op for op in ops if op.name == "memref.alloca" and not len(op.operands)]
    copies = [op for op in ops if op.name == "memref.copy"]
    scratch = {op.result for op in buffers}
    near = {op: tuple(base_of(value) in scratch for value in op.operands) for op in copies}
    reads, writes = ([op for op in copies if near[op] == sides] for sides in ((False, True), (True, False)))
    addresses = _producers(ops, [*reads, *writes], buffers)
    frees = [op for op in ops if op.name == "memref.dealloc" and op.operands[0] in scratch]
    others = {*buffers, *stack, *reads, *writes, *addresses, *frees}
    compute = [op for op in ops if op not in others]
    rank = {**dict.fromkeys(reads, 0), **dict.fromkeys(compute, 1), **dict.fromkeys(writes, 2)}
    order = [rank[op] for op in ops if op in rank and not op.name.startswith("arith.")]
    copied = [base_of(op.operands[1]) for op in reads] + [base_of(op.operands[0]) for op in writes]
    if not copied or order != sorted(order) or len(set(copied)) < len(copied):
        return None
    written = {base_of(op.operands[1]) for op in (*reads, *writes)}
    for op in addresses:
        if not op.name.startswith(_SPECULATABLE) or (op.name == "memref.load" and base_of(op.operands[0]) in written):
            return None
    return _TileLoop(loop, buffers, addresses, reads, compute, writes, stack)


def _producers(
    ops: Sequence[ir.Operation], users: Iterable[ir.Operation], stops: Sequence[ir.Operation] = ()
) -> list[ir.Operation]:
    """Those of `ops` that `users` depend on, in order."""
    needed = {value for op in users for value in op.operands}
    found = []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results) and op not in stops:
            needed.update(op.operands)
            found.append(op)
    return found[::-1]


def _pipeline(match: _TileLoop) -> None:
    old, flag = match.loop, ir.IntegerType.get_signless(1)
    (lower, upper, step), tile = old.operands, body_of(old).arguments[0]
    outside = Cursor(ir.InsertionPoint(old))
    for op in match.stack:  # both halves share it
        op.move_before(old)
    ping, pong = ({op.result: op.clone(outside.at).operation.result for op in match.buffers} for _ in range(2))
    _prefetch(outside, match, {tile: lower, **ping}, upper)
    true = outside.constant(1, flag)
    attributes = {name: old.attributes[name] for name in old.attributes if name != TILE_LOOP}
    loop = outside.op("scf.for", [lower, upper, step, true], [flag], attributes, 1)
    for buffer in (*ping.values(), *pong.values()):
        outside.op("memref.dealloc", [buffer])

    inside, (counter, toggle) = outside.enter(loop, [tile.type, flag])
    following = inside.arith("addi", counter, step)
    halves = inside.op("scf.if", [toggle], regions=2)
    inside.op("scf.yield", [inside.arith("xori", toggle, true)])
    _wrap_compute(match)
    for region, current, other in zip(halves.regions, (ping, pong), (pong, ping), strict=True):
        end = Cursor(ir.InsertionPoint(region.blocks.append())).op("scf.yield")
        half = Cursor(ir.InsertionPoint(end))
        _prefetch(half, match, {tile: following, **other}, upper)
        copy = old.clone(half.at).operation  # far faster from Python than a copy of each op
        body_of(copy).arguments[0].replace_all_uses_with(counter)
        ops = [op.operation for op in body_of(copy).operations][:-1]
        for op, buffer in zip((op for op in ops if op.name == "memref.alloc"), current.values(), strict=True):
            op.result.replace_all_uses_with(buffer)
        for op in ops:
            if op.name not in ("memref.alloc", "memref.dealloc") and anchor_of(op) != PREFETCH:
                op.move_before(end)
        copy.erase()
    old.erase()


def _wrap_compute(match: _TileLoop) -> None:
    """Put the body in the order of addresses, copies in, one region that computes, and copies back."""
    end = body_of(match.loop).operations[-1].operation
    for op in match.reads:
        op.move_before(end)
    at = Cursor(ir.InsertionPoint(end))
    region = at.op("scf.execute_region", [], [], {ANCHOR: ir.StringAttr.get(COMPUTE)}, 1)
    last = at.enter(region)[0].op("scf.yield")
    for op in match.compute:
        op.move_before(last)
    for op in match.writes:
        op.move_before(end)
    for ops, anchor in ((match.reads, PREFETCH), (match.writes, WRITE_BACK)):
        for op in ops:
            op.attributes[ANCHOR] = ir.StringAttr.get(anchor)


def _prefetch(at: Cursor, match: _TileLoop, values: Mapping[ir.Value, ir.Value], upper: ir.Value) -> None:
    """If the tile that `values` names exists, copy it in."""
    if not match.reads:
        return
    values = dict(values)
    with at.when(at.less(values[body_of(match.loop).arguments[0]], upper)) as inside:
        for op in (*_producers(match.addresses, match.reads), *match.reads):
            copy = op.clone(inside.at).operation
            for number, operand in enumerate(op.operands):
                copy.operands[number] = values.get(operand, operand)
            values.update(zip(op.results, copy.results, strict=True))
            if op in match.reads:
                copy.attributes[ANCHOR] = ir.StringAttr.get(PREFETCH)
