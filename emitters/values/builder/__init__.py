"""A typed wrapper over the MLIR bindings."""

from emitters.values.builder.core import Builder, new_context
from emitters.values.builder.value import INDEX, Value

__all__ = ["INDEX", "Builder", "Value", "new_context"]
