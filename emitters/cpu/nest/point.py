"""Where a nest's loops stand, as a symbolic index for each lane."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from emitters.cpu.nest.nest import Axis
from emitters.values.indices import lane
from indexing.expr import Expr, Variable
from indexing.reads import delinearize


class Step(NamedTuple):
    """One step along an axis covers `lanes` points from `start`."""

    start: Expr
    lanes: int


def lane_point(
    axes: Sequence[Axis], steps: Mapping[Variable, Step], outer: Mapping[Variable, Expr]
) -> dict[Variable, Expr]:
    """The value of each variable in `steps` and `outer`. The lanes run through the steps in row-major order."""
    variables = [axis.variable for axis in axes if axis.variable in steps]
    tile = [steps[variable].lanes for variable in variables]
    within = delinearize(lane(math.prod(tile)), tile)
    return {**outer, **{v: steps[v].start + offset for v, offset in zip(variables, within, strict=True)}}
