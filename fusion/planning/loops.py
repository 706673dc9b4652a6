"""The end of a loop's body: handing the carries to the next iteration without copying a large one."""

from __future__ import annotations

from fusion.planning.program import ProgramBuffer
from fusion.planning.scope import Scope
from fusion.planning.storage import is_small


def close_body(body: Scope) -> tuple[tuple[ProgramBuffer, ...], ...]:
    """Deliver the carries, and return the cycles in which addresses rotate.

    A large carry that ends up in another carry's buffer stays there, and the two trade addresses. One that has to be
    computed while the old value is still needed gets a spare buffer, and they take turns.
    """
    storage, homes = body.storage, body.targets
    roots = body.roots(homes)
    small = {number: buffer for number, buffer in roots.items() if is_small(buffer)}
    large = _exclusive(body, {number: buffer for number, buffer in roots.items() if number not in small})
    body.deliver(small)
    storage.use(large.values())

    # Each key takes the address of its value.
    takes = {homes[n]: new for n, new in large.items() if new is not homes[n] and not body.merge(new, homes[n])}
    filled = set(takes.values())
    vacated: dict[int, list[ProgramBuffer]] = {}
    for home in takes:
        if home not in filled:
            vacated.setdefault(home.bytes, []).append(home)
    spares = []
    for home, new in takes.items():
        if new in body.local:
            host = next((other for other in vacated[new.bytes] if body.merge(new, other)), None)
            if host is None:
                spares.append(new)
            else:
                takes[home] = host
                vacated[new.bytes].remove(host)
    for spare in spares:
        old = takes[spare] = vacated[spare.bytes].pop(0)
        storage.lend(spare, body.start, storage.first_use[spare] - 1)
        storage.lend(old, max(storage.last_use[old] + 1, body.start), storage.now)
    return _cycles(takes)


def _exclusive(body: Scope, roots: dict[int, ProgramBuffer]) -> dict[int, ProgramBuffer]:
    """Each root in a writable buffer of its own, which takes a copy of a constant, an invariant or a repeated root."""
    homes = set(body.targets.values())
    result = {number: buffer for number, buffer in roots.items() if buffer is body.targets[number]}
    taken = set(result.values())
    for number, buffer in roots.items():
        if number not in result:
            usable = buffer not in taken and (buffer in body.local or buffer in homes)
            result[number] = buffer if usable else body.duplicate(buffer)
            taken.add(buffer)
    return result


def _cycles(takes: dict[ProgramBuffer, ProgramBuffer]) -> tuple[tuple[ProgramBuffer, ...], ...]:
    cycles = []
    while takes:
        cycle = [next(iter(takes))]
        while (following := takes.pop(cycle[-1])) is not cycle[0]:
            cycle.append(following)
        cycles.append(tuple(cycle))
    return tuple(cycles)
