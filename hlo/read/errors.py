"""The refusals that a caller may want to act on."""

from hlo.errors import FusionError


class DynamicShapeError(FusionError):
    """The module's arguments have dynamic shapes. Read it again with `argument_shapes`."""


class ElidedConstantError(FusionError):
    """The text leaves out the value of a constant. It can be read, but not run, with `allow_elided=True`."""


class SeveralModulesError(FusionError):
    """The message lists the modules of a folder or a file. Read it again with `module`."""


class NeedsLoweringError(Exception):
    """Internal: the module has dynamic shapes, which jaxlib's passes must make static before it can be imported."""
