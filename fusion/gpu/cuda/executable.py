"""A module compiled for CUDA, called from Python."""

from __future__ import annotations

from typing import Any

from emitters.gpu.target import ALIGNMENT
from fusion.gpu.cuda.cards import Allocation, Card, LoadedModule, open_card
from fusion.gpu.cuda.dlpack import Borrowed, DeviceArray, borrow, card_of
from fusion.gpu.executable import GpuExecutable
from fusion.runtime.arrays import allocate, check_count, check_shape, checked_argument
from hlo.errors import FusionError


class CudaExecutable(GpuExecutable):
    """With an argument on a card, a call runs there and gives `DeviceArray`s. Otherwise it gives NumPy arrays."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._modules: dict[int, LoadedModule] = {}

    @property
    def handle(self) -> int:
        """This loads the code on the first card."""
        with self._reported():
            return self._on(0).address

    def __call__(self, *arguments: Any) -> list[Any]:
        artifact = self.artifact
        check_count(artifact.name, artifact.parameters, arguments)
        places = [card_of(argument) for argument in arguments]
        ordinals = sorted({ordinal for ordinal in places if ordinal is not None})
        if len(ordinals) > 1:
            raise FusionError(f"the arguments of {artifact.name} are on several cards: {ordinals}")
        with self._reported():
            module = self._on(ordinals[0] if ordinals else 0)
            card, kept = module.card, list[Any]()
            try:
                given = [
                    self._place(n, argument, places[n] is None, card, kept) for n, argument in enumerate(arguments)
                ]
                arena, *made = (
                    Allocation(card, n) for n in (artifact.arena_bytes, *(r.bytes for r in artifact.results))
                )
                module.enqueue([buffer.address for buffer in (*given, *made)], arena.address)
                if ordinals:
                    return [DeviceArray(*pair) for pair in zip(made, artifact.results, strict=True)]
                results = [allocate(shape) for shape in artifact.results]
                for result, buffer in zip(results, made, strict=True):
                    card.download(result, buffer.address)
                return results
            finally:  # the caller may change or free its arrays as soon as this returns
                card.wait()

    def _place(self, number: int, argument: Any, on_host: bool, card: Card, kept: list[Any]) -> Allocation | Borrowed:
        """The argument on the card. What a pending copy reads joins `kept`."""
        name, shape = self.artifact.name, self.artifact.parameters[number]
        if on_host:
            array, own = checked_argument(name, number, shape, argument), Allocation(card, shape.bytes)
            card.upload(own.address, array)
            kept.append(array)
            return own
        borrowed = borrow(number, argument, card)
        check_shape(name, number, shape, borrowed.shape)
        if borrowed.address % ALIGNMENT == 0:
            return borrowed
        own = Allocation(card, shape.bytes)
        card.copy(own.address, borrowed.address, shape.bytes)
        kept.append(borrowed)
        return own

    def _on(self, ordinal: int) -> LoadedModule:
        with self._loading:
            if ordinal not in self._modules:
                self._modules[ordinal] = LoadedModule(self.artifact, open_card(ordinal), self.options.cache_dir)
            return self._modules[ordinal]
