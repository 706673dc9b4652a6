"""Text as people and other systems save it: encodings, line ends and Markdown. Line numbers are preserved."""

from __future__ import annotations

import json
import re
from itertools import pairwise

import numpy as np

from hlo.errors import FusionError
from hlo.read.dumps import Listed, pick
from hlo.read.limits import MAX_BRACKET_DEPTH

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_COLOUR = r"\x1b\[[0-9;]{0,32}[mK]"  # as in text saved from a terminal
_HEADER = re.compile(r"^[ \t]*HloModule\s", re.MULTILINE)
_SPLIT = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)  # as in the tests of MLIR and XLA
_NAME = re.compile(r"(?:\bHloModule\s+|\bmodule\s+@|\bfunc\.func\s+(?:\w+\s+)?@)([\w.$-]{1,200})")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_END_OF_FILE = "\x00\x1a"  # padding, and DOS's mark
_COMPRESSED = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh9": "bzip2",
}
_LOOKALIKES = {0xA0: " ", 0x202F: " ", 0x3000: " ", 0x200B: None, 0xFEFF: None, 0x2028: "\n"}
_FENCE = re.compile(r"^[ \t]*(```+|~~~+)[^\n`]*\n(.*?)(?:^[ \t]*\1|\Z)", re.MULTILINE | re.DOTALL)
_PROGRAM = re.compile(r"HloModule|func\.func|parameter\(|ROOT ")
_BLANK = r"(?:\s+|//[^\n]*|/\*.*?\*/)*+"
_MLIR = re.compile(
    _BLANK
    + r'(?:[#!]\w|"\w+\.\w+"|func\.func\b|sdy\.mesh\b|(?:builtin\.)?module\s*(?:@|attributes\b|\{(?!\s*[%\w.-]+\s*=)))',
    re.DOTALL,
)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"([{}])"))


def decode(data: bytes) -> str | None:
    """The text in `data`, or None if it is binary."""
    text = _as_unicode(data)
    return None if _CONTROL.search(text) else text


def _as_unicode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. Anything else can only be in a comment or a string, where no harm comes of it."""
    return re.sub(_COLOUR, "", data.decode(json.detect_encoding(data), errors="replace")).rstrip(_END_OF_FILE)


def why_not_text(data: bytes) -> str:
    for magic, kind in _COMPRESSED.items():
        if data.startswith(magic):
            return f"it is compressed with {kind}: unpack it first"
    stray = _CONTROL.search(text := _as_unicode(data))
    assert stray is not None
    return (
        "it is not MLIR bytecode, an HLO proto or a serialised jax.export, "
        f"and as text it has the control character {ord(stray[0]):#04x} on line {line_at(text, stray.start())}"
    )


def program(text: str, filename: str, wanted: str | int | None = None) -> str:
    """The program in `text`, ready for a parser. `wanted` picks one of several by its name or number."""
    if not text.isascii():
        text = text.translate(_LOOKALIKES).encode(errors="replace").decode()
    text = re.sub(_COLOUR, "", text).replace("\f", " ")
    if "\r" in text:
        text = re.sub(r"\r+\n|\r", "\n", text)
    if "```" in text or "~~~" in text:
        fenced = next((block for block in _FENCE.finditer(text) if _PROGRAM.search(block[2])), None)
        if fenced is not None:
            text = "\n" * text.count("\n", 0, fenced.start(2)) + fenced[2]
    text = _one_module(text, filename, wanted)
    if re.fullmatch(_BLANK, text, re.DOTALL):
        raise FusionError(f"{filename}: it is empty")
    if (nul := text.find("\0")) >= 0:
        raise FusionError(f"{filename}:{line_at(text, nul)}: it has a NUL character")
    if re.fullmatch(r"[^\n(){}=]{1,4096}\.(?:hlo|mlir|txt|pb|mlirbc)", text):
        raise FusionError(f"{filename}: {text!r} is a file name and not a program: pass a pathlib.Path")
    brackets = np.frombuffer(text.encode().translate(None, _NOT_BRACKETS), np.uint8)
    steps = np.isin(brackets, list(b"([{")).astype(np.int8) * 2 - 1
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > MAX_BRACKET_DEPTH:
        raise FusionError(f"{filename}: brackets are nested more than {MAX_BRACKET_DEPTH} deep")
    return text


def _one_module(text: str, filename: str, wanted: str | int | None) -> str:
    """The wanted module or the only one, without the log lines or the prose above an HLO module."""
    if "HloModule" not in text and "-----" not in text:
        return text
    code = _COMMENT.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)
    splits = [0, *(found.start() for found in _SPLIT.finditer(text)), len(text)]
    pieces = []
    for first, last in pairwise(splits):
        headers = [] if is_mlir(text[first:last]) else [each.start() for each in _HEADER.finditer(code, first, last)]
        if not headers or _PROGRAM.search(code, first, headers[0]):
            headers[:1] = [first]
        pieces += [(start, end) for start, end in pairwise([*headers, last]) if code[start:end].strip()]
    if not pieces:
        return text
    names = [found[1] if (found := _NAME.search(code, *piece)) else "module" for piece in pieces]
    listed = [Listed(n, name, f" (line {line_at(text, pieces[n - 1][0])})") for n, name in enumerate(names, 1)]
    start, end = pieces[pick(listed, wanted if len(pieces) > 1 else None, filename)]
    return "\n" * text.count("\n", 0, start) + text[start:end]


def is_mlir(text: str) -> bool:
    return _MLIR.match(text) is not None


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
