"""Loop nests: the iteration space that the loop, concatenate, dynamic-update-slice and tiled emitters share."""

from emitters.cpu.nest.emit import emit_nest
from emitters.cpu.nest.nest import Nest, Write
from emitters.cpu.nest.schedule import plan_nest

__all__ = ["Nest", "Write", "emit_nest", "plan_nest"]
