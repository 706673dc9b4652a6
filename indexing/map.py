"""Indexing maps: from an index, through ranges and runtime values, to another index."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from hlo.errors import FusionError
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing import constraints as solver
from indexing.expr import (
    ZERO,
    Constraint,
    Expr,
    Index,
    Mod,
    RuntimeValue,
    Variable,
    of_atom,
    variable,
    variable_atom,
    variables_of,
)

_NEVER = Constraint(ZERO, 1, 0)


class Interval(NamedTuple):
    """Inclusive bounds."""

    low: int
    high: int

    def __repr__(self) -> str:
        return f"[{self.low}, {self.high}]"


class RuntimeSource(NamedTuple):
    """A runtime variable is the element of `instruction` at `at`, clamped to the variable's bounds."""

    instruction: Instruction
    at: Index


def intervals(dims: Iterable[int]) -> tuple[Interval, ...]:
    return tuple(Interval(0, size - 1) for size in dims)


def variables(prefix: str, bounds: Iterable[Interval], first: int = 0) -> Index:
    return tuple(variable(f"{prefix}{n}", *interval) for n, interval in enumerate(bounds, first))


def _atoms(prefix: str, bounds: Iterable[Interval]) -> tuple[Variable, ...]:
    return tuple(variable_atom(f"{prefix}{n}", *interval) for n, interval in enumerate(bounds))


@frozen
class IndexingMap:
    """Relates a point `(d0, ...)` to `results`, for each value of the ranges `[s0, ...]` that meets the constraints.

    The runtime variables `{rt0, ...}` take one value each. `sources` says which, and is None for a parsed map.
    """

    dimensions: tuple[Interval, ...]
    results: Index
    ranges: tuple[Interval, ...] = ()
    runtime: tuple[Interval, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    sources: tuple[RuntimeSource | None, ...] = ()

    @staticmethod
    def identity(dims: Sequence[int]) -> IndexingMap:
        return IndexingMap(intervals(dims), variables("d", intervals(dims)))

    @staticmethod
    def of(
        dims: Sequence[int], results: Index, ranges: Sequence[int] = (), constraints: Iterable[Constraint] = ()
    ) -> IndexingMap:
        """The simplified map of expressions in `d0, ...` and `s0, ...`. Their runtime values become variables."""
        constraints = tuple(constraints)
        exprs = (*results, *(c.expr for c in constraints))
        found = dict.fromkeys(atom for expr in exprs for atom in expr.atoms() if isinstance(atom, RuntimeValue))
        runtime = tuple(Interval(atom.low, atom.high) for atom in found)
        sources = tuple(RuntimeSource(atom.source, atom.index) for atom in found)
        raw = IndexingMap(intervals(dims), results, intervals(ranges), runtime, constraints, sources)
        return raw._substitute(dict(zip(found, variables("rt", runtime), strict=True))).simplify()

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        """The dimension, range and runtime variables, in that order."""
        return (*_atoms("d", self.dimensions), *_atoms("s", self.ranges), *_atoms("rt", self.runtime))

    @property
    def is_known_empty(self) -> bool:
        """Whether the bounds alone show that the domain has no point."""
        return any(v.low > v.high for v in self.variables) or any(c.never for c in self.constraints)

    def evaluate(
        self, point: Sequence[int], ranges: Sequence[int] = (), runtime: Sequence[int] = ()
    ) -> tuple[int, ...] | None:
        """The results, or None outside the domain."""
        if (len(point), len(ranges), len(runtime)) != (len(self.dimensions), len(self.ranges), len(self.runtime)):
            raise FusionError(f"the indexing map {self} takes one value for each of its variables")
        values = dict(zip(self.variables, (*point, *ranges, *runtime), strict=True))
        if not all(atom.low <= value <= atom.high for atom, value in values.items()):
            return None
        if not all(low <= expr.evaluate(values) <= high for expr, low, high in self.constraints):
            return None
        return tuple(expr.evaluate(values) for expr in self.results)

    def image(
        self, point: Sequence[int], read: Callable[[Instruction, tuple[int, ...]], Any] | None = None
    ) -> set[tuple[int, ...]]:
        """The results over all the ranges. `read` gives the elements behind the runtime variables, or None outside."""
        found = set()
        for ranges in itertools.product(*(range(low, high + 1) for low, high in self.ranges)):
            values = dict(zip(self.variables, (*point, *ranges), strict=False))
            choices = (range(low, high + 1) for low, high in self.runtime)
            for runtime in itertools.product(*choices) if read is None else [self._runtime_values(values, read)]:
                if runtime is not None and (result := self.evaluate(point, ranges, runtime)) is not None:
                    found.add(result)
        return found

    def _runtime_values(self, values: dict[Variable, int], read: Callable[..., Any]) -> tuple[int, ...] | None:
        atoms = _atoms("rt", self.runtime)
        pending = dict(zip(atoms, self.sources, strict=True))
        while pending:
            atom, source = next((a, s) for a, s in pending.items() if s is None or variables_of(s.at) <= values.keys())
            if source is None:
                raise FusionError(f"the runtime variable {atom} has no source")
            at = tuple(expr.evaluate(values) for expr in source.at)
            if not all(0 <= i < size for i, size in zip(at, source.instruction.dims, strict=True)):
                return None
            values[atom] = min(max(int(read(source.instruction, at)), atom.low), atom.high)
            del pending[atom]
        return tuple(values[atom] for atom in atoms)

    def compose(self, then: IndexingMap) -> IndexingMap:
        """This map followed by `then`, simplified."""
        if len(self.results) != len(then.dimensions):
            raise FusionError(f"a map with {len(self.results)} results cannot feed one with {len(then.dimensions)}")
        ranges, runtime = (
            variables("s", then.ranges, len(self.ranges)),
            variables("rt", then.runtime, len(self.runtime)),
        )
        moved = then._substitute(dict(zip(then.variables, (*self.results, *ranges, *runtime), strict=True)))
        inside = (Constraint(expr, *bounds) for expr, bounds in zip(self.results, then.dimensions, strict=True))
        return IndexingMap(
            self.dimensions,
            moved.results,
            self.ranges + then.ranges,
            self.runtime + then.runtime,
            (*self.constraints, *inside, *moved.constraints),
            self.sources + moved.sources,
        ).simplify()

    def inverse(self, dims: Sequence[int]) -> IndexingMap:
        """The relation read backwards, from results that lie in `dims`. What they do not determine becomes a range."""
        ranges, point = self.dimensions + self.ranges, variables("d", intervals(dims))
        moved = self._substitute(dict(zip(self.variables, variables("s", ranges), strict=False)))
        equal = (Constraint(expr - d, 0, 0) for expr, d in zip(moved.results, point, strict=True))
        results = variables("s", self.dimensions)
        constraints = (*moved.constraints, *equal)
        return IndexingMap(intervals(dims), results, ranges, self.runtime, constraints, moved.sources).simplify()

    def simplify(self) -> IndexingMap:
        """The same relation with tight bounds, normal constraints, and no variable that it can do without."""
        current = self
        while not current.is_known_empty:
            if not current.ranges and not current.runtime and all(c.always for c in current.constraints):
                return replace(current, results=tuple(map(solver.with_remainders, current.results)), constraints=())
            current = replace(current, constraints=tuple(solver.merge(current.constraints)))
            if current.is_known_empty:
                break
            simpler = current._tighten() or current._eliminate() or current._rescale() or current._drop_unused()
            if simpler is None:
                return replace(current, results=tuple(map(solver.with_remainders, current.results)))
            current = simpler
        return IndexingMap(self.dimensions, (ZERO,) * len(self.results), constraints=(_NEVER,))

    def _substitute(self, values: Mapping[Any, Expr], **fields: Any) -> IndexingMap:
        return replace(
            self,
            results=tuple(expr.substitute(values) for expr in self.results),
            constraints=tuple(Constraint(expr.substitute(values), low, high) for expr, low, high in self.constraints),
            sources=tuple(s and s._replace(at=tuple(e.substitute(values) for e in s.at)) for s in self.sources),
            **fields,
        )

    def _tighten(self) -> IndexingMap | None:
        """A constraint on one variable becomes its bounds. Not so for a runtime variable, whose bounds clamp it."""
        count = len(self.dimensions)
        free = self.variables[: count + len(self.ranges)]
        tight = {c.expr.atom: Interval(c.low, c.high) for c in self.constraints if c.expr.atom in free}
        if not tight:
            return None
        bounds = tuple(tight.get(atom, Interval(atom.low, atom.high)) for atom in free)
        values = {atom: variable(atom.name, *tight[atom]) for atom in free if atom in tight}
        return self._substitute(values, dimensions=bounds[:count], ranges=bounds[count:])

    def _eliminate(self) -> IndexingMap | None:
        """Solve an equality for a range variable."""
        behind_runtime = variables_of(expr for source in self.sources if source for expr in source.at)
        runtime = set(_atoms("rt", self.runtime))
        for unknown, value in solver.solutions(self.constraints, _atoms("s", self.ranges)):
            if unknown not in behind_runtime or not value.variables & runtime:
                solved = self._substitute({unknown: value})
                return replace(solved, constraints=(*solved.constraints, Constraint(value, unknown.low, unknown.high)))
        return None

    def _rescale(self) -> IndexingMap | None:
        """A range that a constraint limits to every n-th value becomes a shorter one."""
        atoms = _atoms("s", self.ranges)
        for expr, low, high in self.constraints:
            if not isinstance(mod := expr.atom, Mod) or low != high:
                continue
            atom = (mod.dividend - mod.dividend.offset).atom
            if isinstance(atom, Variable) and atom in atoms:
                first = atom.low + (low - mod.dividend.offset - atom.low) % mod.divisor
                bounds = Interval(0, (atom.high - first) // mod.divisor)
                ranges = tuple(bounds if other is atom else old for other, old in zip(atoms, self.ranges, strict=True))
                return self._substitute({atom: variable(atom.name, *bounds) * mod.divisor + first}, ranges=ranges)
        return None

    def _drop_unused(self) -> IndexingMap | None:
        """Drop the range and runtime variables that nothing mentions, and merge those with one source."""
        ranges, runtime = _atoms("s", self.ranges), _atoms("rt", self.runtime)
        first: dict[Any, Variable] = {}
        origins = zip(runtime, self.runtime, self.sources, strict=True)
        twins = {atom: first.setdefault((bounds, source or atom), atom) for atom, bounds, source in origins}
        used = variables_of(self._expressions())
        if repeats := {atom: of_atom(twin) for atom, twin in twins.items() if twin is not atom and atom in used}:
            return self._substitute(repeats)
        if used.issuperset(ranges + runtime):
            return None
        values: dict[Variable, Expr] = {}
        fields = {}
        for prefix, field, atoms in (("s", "ranges", ranges), ("rt", "runtime", runtime)):
            kept = [atom for atom in atoms if atom in used]
            fields[field] = tuple(Interval(atom.low, atom.high) for atom in kept)
            values.update(zip(kept, variables(prefix, fields[field]), strict=True))
        sources = tuple(source for atom, source in zip(runtime, self.sources, strict=True) if atom in used)
        return replace(self, sources=sources)._substitute(values, **fields)

    def _expressions(self) -> Iterator[Expr]:
        yield from self.results
        yield from (constraint.expr for constraint in self.constraints)
        yield from (expr for source in self.sources if source for expr in source.at)

    def __repr__(self) -> str:
        if self.is_known_empty:
            return "KNOWN EMPTY"

        def listed(items: Iterable[Any]) -> str:
            return ", ".join(map(str, items))

        text = f"({listed(_atoms('d', self.dimensions))})"
        text += f"[{listed(_atoms('s', self.ranges))}]" if self.ranges else ""
        text += f"{{{listed(_atoms('rt', self.runtime))}}}" if self.runtime else ""
        domain = [*(f"{atom} in [{atom.low}, {atom.high}]" for atom in self.variables), *self.constraints]
        return f"{text} -> ({listed(self.results)})" + (f", domain: {listed(domain)}" if domain else "")
