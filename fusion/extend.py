"""What an emitter outside this package is written with. Hand it to the compiler with the option `emitters`."""

from emitters.heroes.outside import DeclaredPlan as KernelPlan
from emitters.heroes.outside import OutsideEmitter as Emitter
from emitters.heroes.outside_kernel import OutsideKernel as KernelBuilder
from emitters.ir.fusion import Fusion
from emitters.ir.plan import Refusal
from emitters.ir.target import Config
from emitters.values.builder import Value
from emitters.values.indices import lane
from indexing.work import WorkDimensions

__all__ = ["Config", "Emitter", "Fusion", "KernelBuilder", "KernelPlan", "Refusal", "Value", "WorkDimensions", "lane"]
