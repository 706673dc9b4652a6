"""A scan on a GPU. A subgroup takes a line that lies along memory, and one thread any other."""

from __future__ import annotations

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.target import gpu_of
from emitters.heroes.tiled.scan import Scan
from emitters.ir.building import below, groups, loop
from emitters.ir.schedule import Access, Primitive, Role, Schedule
from emitters.ir.target import Config
from emitters.values.builder import Value
from emitters.values.site import Site
from hlo.ir import Instruction
from indexing.expr import Expr, Index, variable
from indexing.rounding import power_of_two_above


def plan_scan(op: Instruction, config: Config) -> Schedule:
    scan, (source, init) = Scan(op), op.operands
    team = min(gpu_of(config).subgroup, power_of_two_above(scan.length)) if scan.inner == 1 else 1
    lines, slots, steps = scan.outer * scan.inner, gpu_of(config).threads // team, -(-scan.length // team)
    sizes = {"group": -(-lines // slots), "slot": slots, "member": team, "step": steps}
    group, slot, member, step = (variable(name, 0, size - 1) for name, size in sizes.items())

    def index_at(line: Expr, position: Expr) -> Index:
        return scan.index(line // scan.inner, position, line % scan.inner)

    def emit(kernel: GpuKernel, site: Site) -> None:
        line, clamped = site(group * slots + slot), kernel.indices.clamped

        def advance(number: Expr, carried: list[Value]) -> list[Value]:
            """A thread past the end reads the last element again, which only those further on take in."""
            position = number * team + site(member)
            index = index_at(clamped(line, 0, lines - 1), clamped(position, 0, scan.length - 1))
            prefix = total = kernel.value(source, index)
            for distance in (1 << k for k in range(team.bit_length() - 1)):
                other, upper = kernel.exchange(total, distance), kernel.is_upper(distance)
                prefix = upper.select(scan.combine(other, prefix), prefix)
                total = scan.combine(upper.select(other, total), upper.select(total, other))
            with kernel.within(line, lines), kernel.within(position, scan.length):
                kernel.outputs[op].store(index, scan.total(carried, prefix))
            return scan.advance(carried, total)

        kernel.fold(0, steps, scan.start(kernel.value(init, ())), advance)

    line, position = group * slots + slot, step * team + member
    index, inside = index_at(line, position), (below(line, lines), below(position, scan.length))
    core = Primitive("scan a line", emit, (step,), [Access(source, index, inside)], [Access(op, index, inside)], steps)
    return groups([group], *loop(Role.THREAD, slot, *loop(Role.THREAD, member, core), stride=team))
