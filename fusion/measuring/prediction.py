"""A kernel's time before it has run."""

from __future__ import annotations

from emitters.ir.target import Config
from emitters.model.overlap import predicted_cycles
from fusion.measuring.costs import kernel_cost
from fusion.planning.kernels import SharedKernel

# Round figures for a server's core, and for a data-centre card.
_CPU_HERTZ = 3e9
_GPU_LAUNCH_SECONDS, _GPU_BYTES_A_SECOND, _GPU_FLOPS = 2e-6, 2e12, 5e13


def predicted_seconds(kernel: SharedKernel, config: Config) -> float:
    """Of one call. It serves to rank kernels: no clock or bandwidth is measured for it."""
    if config.target.backend == "cpu":
        return predicted_cycles(kernel.plan, config, kernel.inline) / _CPU_HERTZ
    cost = kernel_cost(kernel.plan)
    return _GPU_LAUNCH_SECONDS + max(cost.bytes / _GPU_BYTES_A_SECOND, cost.flops / _GPU_FLOPS)
