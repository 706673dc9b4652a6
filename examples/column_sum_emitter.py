"""An emitter for the reduction of a matrix's columns, by any reducer of one array."""

from fusion.extend import Emitter, KernelPlan, Refusal, WorkDimensions, lane


def claims(op):
    return op.opcode == "reduce" and len(op.operands) == 2 and len(op.dims) == 1 and op["dimensions"] == (0,)


def plan(fusion, config):
    """A work group takes one vector of columns down all the rows. The columns that are left over come last."""
    hero = fusion.outputs[0]
    if not claims(hero) or len(fusion.results) > 1:
        return Refusal(f"{hero.name} is not a lone reduction of columns")
    lanes = min(config.lanes(hero.dtype), hero.dims[0])
    return KernelPlan(fusion, hero, WorkDimensions(-(-hero.dims[0] // lanes), 1, (lanes,)))


def emit(plan, kernel):
    hero, (lanes,) = plan.hero, plan.work.tile
    matrix, init = hero.operands
    rows, columns = matrix.dims

    def reduce(first, width):
        column = first + lane(width)

        def step(row, carried):
            return kernel.call(hero["body"], carried[0], kernel.value(matrix, (row, column)))

        (total,) = kernel.fold(0, rows, [kernel.value(init, ()).splat(width)], step)
        kernel.outputs[hero].store((column,), total)

    whole, rest = divmod(columns, lanes)
    with kernel.work_groups(whole, cycles=4 * rows) as group:
        reduce(group * lanes, lanes)
    if rest:
        reduce(whole * lanes, rest)


EMITTER = Emitter("column_sum", plan, emit, claims)
