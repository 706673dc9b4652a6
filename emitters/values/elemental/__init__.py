"""HLO's elementwise ops on scalars and vectors of any length."""

from emitters.values.elemental.conversion import convert
from emitters.values.elemental.lanewise import call, is_lanewise
from emitters.values.elemental.table import apply

__all__ = ["apply", "call", "convert", "is_lanewise"]
