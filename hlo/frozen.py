"""Frozen dataclasses that are cheap to define and to make.

`dataclass(frozen=True)` compiles six methods for each class, which was two fifths of the time to import the compiler.
Here only `__init__` is compiled, when it is first called. `dataclasses.field`, `fields` and `replace` work as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields, is_dataclass
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

_T = TypeVar("_T")


@overload
def frozen(cls: type[_T], /) -> type[_T]: ...
@overload
def frozen(*, eq: bool) -> Callable[[type[_T]], type[_T]]: ...


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, eq: bool = True) -> Any:
    """Without `eq`, instances compare by identity. A subclass with further fields must use this decorator too."""
    if cls is None:
        return lambda cls: frozen(cls, eq=eq)  # type: ignore[call-overload]
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` works one out from the signature
    dataclass(cls, init=False, repr=False, eq=False, frozen=is_dataclass(cls))  # it must agree with its bases
    cls.__dataclass_params__.frozen = True
    methods: dict[str, Any] = {
        "__init__": _Init(cls),
        "__repr__": _repr,
        "__setattr__": _refuse,
        "__delattr__": _refuse,
    }
    if eq:
        values = attrgetter("__class__", *(each.name for each in fields(cls) if each.compare))
        methods["__eq__"] = lambda a, b: values(a) == values(b) if a.__class__ is b.__class__ else NotImplemented
        methods["__hash__"] = lambda self: hash(values(self))
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


class _Init:
    """Stands for a class's `__init__` until that is first looked up."""

    def __init__(self, owner: type) -> None:
        self._owner = owner

    def __get__(self, instance: Any, cls: type) -> Any:
        owner: Any = self._owner
        own, scope = fields(owner), dict[str, Any](__missing=MISSING)
        positional, by_name = (
            [_parameter(each, scope) for each in own if each.kw_only is kind] for kind in (False, True)
        )
        lines = [
            f"def __init__(self, {', '.join(positional + ['*'] * bool(by_name) + by_name)}):",
            "__own = self.__dict__",
        ]
        for each in own:
            made = f"_{each.name}() if {each.name} is __missing else " * (each.default_factory is not MISSING)
            lines.append(f"__own[{each.name!r}] = {made}{each.name}")
        exec("\n ".join(lines + ["self.__post_init__()"] * hasattr(owner, "__post_init__")), scope)
        owner.__init__ = init = scope["__init__"]
        init.__qualname__ = f"{owner.__qualname__}.__init__"
        return init.__get__(instance, cls)


def _parameter(each: Field[Any], scope: dict[str, Any]) -> str:
    if each.default_factory is not MISSING:
        scope[f"_{each.name}"] = each.default_factory
        return f"{each.name}=__missing"
    scope[f"_{each.name}"] = each.default
    return each.name if each.default is MISSING else f"{each.name}=_{each.name}"


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: Any, name: str, *_: Any) -> None:
    raise FrozenInstanceError(f"cannot change the field {name!r} of a {type(self).__name__}")
