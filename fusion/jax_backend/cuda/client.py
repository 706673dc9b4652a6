"""Starting the backend as a CUDA client."""

from __future__ import annotations

from typing import Any

import jax

from fusion.devices.chips import OLDEST_CAPABILITY
from fusion.devices.launcher import Driver, LaunchError
from fusion.jax_backend import private
from hlo.errors import FusionError


def make_client() -> Any:
    """It also answers to `cuda` unless the stock backend does, since JAX picks its lowering rules by that name."""
    try:
        capability = Driver().capability
    except LaunchError as error:
        raise FusionError(f"FUSION_TARGET is cuda, but {error}") from None
    if capability < OLDEST_CAPABILITY:
        raise FusionError(
            f"the card is an sm_{capability}, and hlo-fusion needs sm_{OLDEST_CAPABILITY} or later: "
            "use JAX_PLATFORMS=cuda"
        )
    if not private.has_cuda_plugin():
        raise FusionError("FUSION_TARGET is cuda, but JAX's CUDA plugin has not loaded: install hlo-fusion[jax-cuda]")
    started, requested = private.started_backends(), private.requested_platforms()
    beside_stock = "cuda" in started or not {"cuda", "gpu"}.isdisjoint(requested)
    if beside_stock and jax.distributed.is_initialized():
        raise FusionError("under jax.distributed it cannot run beside the cuda backend: set JAX_PLATFORMS=fusion")
    client = private.make_cuda_client(preallocate=not beside_stock)
    if requested and "cpu" not in requested and "cpu" not in started:
        started["cpu"] = private.make_cpu_client()  # a callback's arguments are put there
    if not beside_stock:
        started["cuda"] = client
    return client
