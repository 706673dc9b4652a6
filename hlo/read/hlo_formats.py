"""HLO text and protos, which jaxlib converts to StableHLO with fusions, bitcasts and layouts intact.

The conversions can abort on bad input, so they are only ever called through `isolated`.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from jaxlib import _hlo, _jax

from hlo.errors import FusionError
from hlo.read import opaque
from hlo.read.errors import ElidedConstantError
from hlo.read.text import line_at

_DEFINITION = re.compile(r"[ \t]*(?:ROOT[ \t]+)?%?([A-Za-z_][\w.-]*)[ \t]*=[ \t]*(?:\(|\w+\[)")
_ELIDED = re.compile(r"\bconstant\([^\n]{0,4096}?\{\s*\.\.\.\s*\}")
_COMMENT_OR_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_OP_NAME = re.compile(r'\bop_(name|type)="((?:[^"\\]|\\.)*+)"')
_SYNTAX_ERROR = re.compile(r"(\d+):(\d+): error: (.*)")
_PARAMETER = re.compile(r"\bparameter\((\d{1,20})\)")
_STATUS = re.compile(r"^[A-Z_]+: ")
_UNPLACED = (  # (a word of XLA's message, the likely place, the cause)
    ("overflow", r"\w\[[\d,]*\d{10}", "this array has too many elements"),
    ("malformed", r"\btoken\[\d", "a token has no dimensions"),
    ("malformed", r"\btoken\[\] *(?:constant|compare|add)\(", "a token is not a value to compute with"),
    ("Expected a tuple", r"= *\w+\[\S* +tuple\(", "a tuple must have a tuple's shape"),
)
_MAX_REPRINTED_BYTES = 1 << 24  # a larger proto is mostly constants, which are slow to print and to parse


def _without_comments(text: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda found: "\n" * found[0].count("\n"), text)


def refuse_elided_constants(text: str, filename: str) -> None:
    """XLA's parser would silently fill such a constant with arbitrary numbers."""
    if "..." in text and (elided := _ELIDED.search(code := _without_comments(text))):
        raise ElidedConstantError(
            f"{filename}:{line_at(code, elided.start())}: the value of this constant was left out of the dump: "
            "dump again with --xla_dump_large_constants=true"
        )


def instruction_lines(text: str) -> dict[str, int]:
    """The line of each instruction whose name no other has."""
    found = [
        (match[1], number) for number, line in enumerate(text.split("\n"), 1) if (match := _DEFINITION.match(line))
    ]
    counts = Counter(name for name, _ in found)
    return {name: number for name, number in found if counts[name] == 1}


def convert_text(text: str, filename: str, lines: Mapping[str, int]) -> bytes:
    module = _parse(_with_own_names(text), filename)
    if opaque.needs_restating(text):
        elided = "..." in text and _ELIDED.search(_without_comments(text))
        module = _parse(opaque.restated(_printed(module, large_constants=not elided)), filename)
    return _convert(module.as_serialized_hlo_module_proto(), filename, lines)


def convert_proto(proto: bytes, filename: str) -> bytes:
    module = _hlo.HloModule.from_serialized_hlo_module_proto(proto)
    if len(proto) > _MAX_REPRINTED_BYTES:
        return _convert(proto, filename, {})
    return convert_text(_printed(module), filename, {})


def _printed(module: Any, large_constants: bool = True) -> str:
    options = _hlo.HloPrintOptions()
    options.print_large_constants, options.print_control_dependencies = large_constants, False
    return module.to_string(options)


def _with_own_names(text: str) -> str:
    """The conversion names an op after the `op_name` in its metadata, so end that in the instruction's own name."""
    if "metadata={" not in text:
        return text
    if not re.search(r"^\s*StackFrames\b", text, re.MULTILINE):  # a pasted computation has left their table behind
        text = re.sub(r"\bstack_frame_id=\d+", "", text)
    lines = text.split("\n")
    for number, line in enumerate(lines):
        head, metadata, tail = line.partition(" metadata={")
        if metadata and "}" in tail and (definition := _DEFINITION.match(head)):
            # XLA joins the names of ops that it has merged with a semicolon.
            scope, slash, _ = dict(_OP_NAME.findall(tail)).get("name", "").partition(";")[0].rpartition("/")
            lines[number] = f'{head}{metadata}op_name="{scope}{slash}{definition[1]}" {_OP_NAME.sub("", tail)}'
    return "\n".join(lines)


def _parse(text: str, filename: str) -> Any:
    original, statements = text, [line for line in _without_comments(text).split("\n") if line.strip()]
    if statements and _DEFINITION.match(statements[0]) and sum(map(bool, map(_DEFINITION.match, statements))) > 1:
        text = f"ENTRY main {{ {text}\n}}"  # instructions pasted without their computation
    elif statements and not _DEFINITION.match(statements[0]) and "HloModule" not in statements[0]:
        text = f"HloModule pasted {text}"
    try:
        return _hlo.hlo_module_from_text(text)
    except RuntimeError as error:
        complaints = [each for each in _SYNTAX_ERROR.findall(str(error)) if "cannot parse as" not in each[2]]
        if complaints:
            line, column, cause = complaints[0]
            cause = re.sub(r"^expects opcode but sees: .*, error: U", "u", cause)
            column = int(column) - (text.find(original) if line == "1" else 0)
            raise FusionError(f"{filename}:{line}:{column}: {cause[:1000]}{_hint(original, int(line))}") from None
        code = _without_comments(text)
        if negative := re.search(r"\w\[[\d, ]*-\d", code):  # the parser gives up on these without a word
            raise FusionError(f"{filename}:{line_at(code, negative.start())}: a dimension is negative") from None
        raise FusionError(f"{filename}: {_STATUS.sub('', str(error)).strip()[:1000]}") from None


def _hint(text: str, line: int) -> str:
    """A likely cause for a parse error, since XLA's message names only the token that it expected."""
    code, shown = _without_comments(text), "".join(text.split("\n", line)[line - 1 : line]).strip()
    if code.count("{") > code.count("}"):
        return " (a { is never closed: is the file cut short?)"
    return f", in {shown[:80] + '...' * (len(shown) > 80)!r}" if shown else ""


def locate(error: FusionError, text: str, filename: str) -> FusionError:
    """The error with a line, for the common mistakes that XLA reports without one."""
    code, message = _without_comments(text), str(error).removeprefix(f"{filename}: ")
    if layout := re.search(r"minor_to_major.*: (\{[-\d, ]*)\}; shape: (\S+)", message):
        offset = code.replace(" ", "").find(layout[2] + layout[1].replace(" ", ""))
        if offset >= 0:
            return FusionError(f"{filename}:{line_at(code.replace(' ', ''), offset)}: {message}")
    for symptom, pattern, cause in _UNPLACED if message != str(error) else ():
        if symptom in message and (found := re.search(pattern, code)):
            return FusionError(f"{filename}:{line_at(code, found.start())}: {cause}")
    if "param_no" in message or "param_instructions" in message:
        starts = [found.end() for found in re.finditer(r"\{[ \t]*$", code, re.MULTILINE)]
        for start, end in itertools.pairwise([0, *starts, len(code)]):
            parameters = list(_PARAMETER.finditer(code, start, end))
            unused = set(range(len(parameters)))
            for parameter in parameters:
                if int(parameter[1]) not in unused:
                    return FusionError(
                        f"{filename}:{line_at(code, parameter.start())}: {parameter[0]}: this computation's "
                        f"parameters must be numbered from 0 to {len(parameters) - 1}, once each"
                    )
                unused.remove(int(parameter[1]))
    return error


def _convert(proto: bytes, filename: str, lines: Mapping[str, int]) -> bytes:
    try:
        return _jax.mlir.hlo_to_stablehlo(proto)
    except RuntimeError as error:
        message = _STATUS.sub("", str(error)).strip()
        name = next(
            (each for each in re.findall(r'(?:loc\("(?:[^"]*/)?|%|error: )([\w.-]+)', message) if each in lines), None
        )
        cause = re.search(r"error: (?:loc\(.*?\): )?(.*)", message)
        where = f"{filename}:{lines[name]}" if name else filename
        raise FusionError(f"{where}: {(cause[1] if cause else message)[:1000]}") from None


def module_proto(data: bytes) -> bytes | None:
    """The HloModuleProto in `data`, or None. An HloSnapshot starts with an HloProto, and that with the module."""
    for _ in range(3):
        first = first_field(data)
        if first is None:
            return None
        if first_field(first) is None:  # then it is the module's name
            return data if first.isascii() and first.decode().isprintable() and first else None
        data = first
    return None


def first_field(message: bytes) -> bytes | None:
    """The contents of a leading protobuf field with number 1 and a length."""
    if message[:1] != b"\x0a":
        return None
    length = 0
    for index, byte in enumerate(message[1:6]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return message[index + 2 : index + 2 + length] if index + 2 + length <= len(message) else None
    return None
