"""The table that makes equal expressions one object, and a bounded memo of what was worked out from them.

The memo also keeps expressions alive, since a compile would otherwise make and drop the same ones many times. A static
entry serves later compiles too. Any other refers to instructions, and so lasts only within `keeping_expressions`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_lock = threading.RLock()

_memo: dict[Hashable, Any] = {}
_transient: list[Hashable] = []  # the keys of the entries that are not static
_keepers: list[None] = []
_MOST_KEPT = 100_000  # about 35 MB

recall: Callable[[Hashable], Any] = _memo.get


def keep(key: Hashable, value: _T, is_static: bool) -> _T:
    """Let `recall` find `value` for a while."""
    with _lock:
        if len(_memo) >= _MOST_KEPT:
            _memo.clear()
            _transient.clear()
        if is_static or _keepers:
            _memo[key] = value
            if not is_static:
                _transient.append(key)
    return value


def intern(*key: Any) -> Any:
    """The one instance of the class `key[0]` that is made from the rest of `key`."""
    found = _memo.get(key)
    if found is None:
        with _lock:
            found = _interned.get(key)
            if found is None:
                found = _interned[key] = key[0](*key[1:])
            keep(key, found, found.is_static)
    return found


@contextmanager
def keeping_expressions() -> Iterator[None]:
    _keepers.append(None)
    try:
        yield
    finally:
        with _lock:
            _keepers.pop()
            while _transient and not _keepers:
                _memo.pop(_transient.pop(), None)
