"""Indexing maps from XLA's text form."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from hlo.errors import FusionError
from indexing.constraints import with_remainders
from indexing.expr import Constraint, Expr, constant, extremum
from indexing.map import IndexingMap, Interval, variables

_T = TypeVar("_T")
_TOKEN = re.compile(r"->|[A-Za-z_][\w.$]*|\w+|\S", re.ASCII)
_ATTRIBUTE = re.compile(r"\s*(?:#\w+ = )?#?(?:\w+\.)?indexing_map<(.*)>\s*", re.DOTALL)  # in MLIR, maybe in pieces
_FLAG = re.compile(r",\s*(?:is_simplified: \w+\s*)?\Z")
_MAX_NESTING = 64


def parse_map(text: str) -> IndexingMap:
    """Variables may have any names, and become `d0`, `s0`, `rt0` and so on. Constraints are kept as written."""
    if attribute := _ATTRIBUTE.fullmatch(text):
        text = "".join(re.findall(r'"([^"]*)"', attribute[1])) or attribute[1]
    text = _FLAG.sub("", text)
    if text.strip() == "KNOWN EMPTY":
        return IndexingMap((), (), constraints=(Constraint(constant(0), 1, 0),))
    return _Parser(text).parse()


def _is_name(token: str) -> bool:
    return token[:1].isidentifier()


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.tokens, self.position = text, [*_TOKEN.findall(text), ""], 0
        self.names: dict[str, Expr] = {}
        self.nesting = 0

    def parse(self) -> IndexingMap:
        groups = [self.listed("(", self.name, ")")]
        groups += [self.listed(a, self.name, b) if self.next == a else [] for a, b in ("[]", "{}")]
        declared = [name for group in groups for name in group]
        if len(set(declared)) < len(declared):
            self.fail("a variable is declared twice")
        self.expect("->")
        # Expressions are simplified as they are built, so the bounds that follow them are read first.
        results_at = self.position
        end = self.tokens.index("domain") - 1 if "domain" in self.tokens else len(self.tokens) - 1
        self.position = end
        if self.next or declared:
            self.expect(",", "domain", ":")
        bounds = [tuple(self.bounds(name, name == declared[0]) for name in group) for group in groups]
        for prefix, group, intervals in zip(("d", "s", "rt"), groups, bounds, strict=True):
            self.names.update(zip(group, variables(prefix, intervals), strict=True))
        constraints: list[Constraint] = []
        while self.next:
            if declared or constraints:
                self.expect(",")
            constraints.append(Constraint(self.sum(), *self.interval()))
        self.position = results_at
        results = tuple(map(with_remainders, self.listed("(", self.sum, ")")))
        if self.position != end:
            self.fail(f"unexpected '{self.next}' after the results")
        return IndexingMap(bounds[0], results, bounds[1], bounds[2], tuple(constraints), (None,) * len(bounds[2]))

    @property
    def next(self) -> str:
        return self.tokens[self.position]

    def take(self) -> str:
        if not self.next:
            self.fail("it ends too early")
        self.position += 1
        return self.tokens[self.position - 1]

    def accept(self, token: str) -> bool:
        return self.next == token and bool(self.take())

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                self.fail(f"expected '{token}' but found " + (f"'{self.next}'" if self.next else "the end"))

    def fail(self, reason: str) -> NoReturn:
        raise FusionError(f"cannot parse the indexing map {self.text!r}: {reason}")

    def listed(self, opening: str, item: Callable[[], _T], closing: str) -> list[_T]:
        self.expect(opening)
        items = [] if self.next == closing else [item()]
        while self.accept(","):
            items.append(item())
        self.expect(closing)
        return items

    def name(self) -> str:
        token = self.take()
        return token if _is_name(token) else self.fail(f"'{token}' is not a variable's name")

    def integer(self) -> int:
        sign, token = -1 if self.accept("-") else 1, self.take()
        return sign * int(token) if token.isascii() and token.isdigit() else self.fail(f"'{token}' is not an integer")

    def bounds(self, name: str, is_first: bool) -> Interval:
        self.expect(*([name] if is_first else [",", name]))
        return self.interval()

    def interval(self) -> Interval:
        self.expect("in")
        ends = self.listed("[", self.integer, "]")
        return Interval(*ends) if len(ends) == 2 else self.fail("an interval has two ends")

    def sum(self) -> Expr:
        total = self.product()
        while self.next in ("+", "-"):
            total = total + self.product() if self.take() == "+" else total - self.product()
        return total

    def product(self) -> Expr:
        left = self.factor()
        while self.next in ("*", "/", "floordiv", "ceildiv", "mod", "%"):
            left, operator, right = with_remainders(left), self.take(), self.factor()
            if operator == "*":
                if not left.is_constant and not right.is_constant:
                    self.fail("a product needs a constant factor")
                left = left * right.offset if right.is_constant else right * left.offset
            elif not right.is_constant or right.offset <= 0:
                self.fail(f"{operator} needs a positive constant on its right")
            elif operator in ("mod", "%"):
                left %= right.offset
            else:
                left = (left + (right.offset - 1 if operator == "ceildiv" else 0)) // right.offset
        return left

    def factor(self) -> Expr:
        is_call = self.next in ("min", "max") and self.tokens[self.position + 1] == "("
        if self.next not in ("-", "(") and not is_call:
            if not _is_name(self.next):
                return constant(self.integer())
            return self.names[self.take()] if self.next in self.names else self.fail(f"'{self.next}' is not declared")
        self.nesting += 1
        if self.nesting > _MAX_NESTING:
            self.fail("it is nested too deeply")
        if (first := self.take()) == "-":
            value = -self.factor()
        elif is_call:
            if len(operands := self.listed("(", self.sum, ")")) != 2:
                self.fail(f"{first} takes two operands")
            value = extremum(first, *operands)
        else:
            value = self.sum()
            self.expect(")")
        self.nesting -= 1
        return value
