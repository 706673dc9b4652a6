"""A GPU's LLVM module as host code, in which each of the GPU's intrinsics is a call back to Python."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable

from llvmlite import binding as llvm

from fusion.gpu.llvm_exits import DYNAMIC_MEMORY

DYNAMIC_ROOM = 256 << 10
SLOT = 8  # bytes for each argument of an intrinsic. Its result replaces them.
SLOTS = 10

# The entries of `position`, which the scheduler sets before it runs a thread.
_POSITIONS = {
    "nvvm.read.ptx.sreg.tid.x": 0,
    "nvvm.read.ptx.sreg.ctaid.x": 1,
    "nvvm.read.ptx.sreg.ctaid.y": 2,
    "nvvm.read.ptx.sreg.nctaid.x": 3,
    "amdgcn.workitem.id.x": 0,
    "amdgcn.workgroup.id.x": 1,
    "amdgcn.workgroup.id.y": 2,
}
_Hook = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)
POLL, _POLL = "nvvm.emulated.poll", re.compile(r"(?m)^  %\S+ = load atomic ")
_SHARED = re.compile(r"^@([\w.]+) = internal (?:unnamed_addr )?addrspace\(3\) global", re.MULTILINE)


class HostModule:
    """`hook` gets the name of an intrinsic and the address of its slots. `shared` has each array's address and size."""

    def __init__(self, text: str, hook: Callable[[str, int], None]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.position = (ctypes.c_int32 * 4)()
        self._names: list[str] = []
        self._hook = _Hook(lambda number, slots: hook(self._names[number], slots))
        if _POLL.search(text):  # a thread that waits for another group must let that one run
            text = _POLL.sub(rf"  call void @llvm.{POLL}()\n\g<0>", text) + f"\ndeclare void @llvm.{POLL}()\n"
        original = llvm.parse_assembly(text)
        definitions = [self._define(f) for f in original.functions if re.match(r"llvm\.(nvvm|amdgcn)\.", f.name)]
        kernels = [function for function in original.functions if not function.is_declaration]
        self.hooked = {f.name for f in kernels if any(name in str(f) for name in self._names)}
        arities = {function.name: len(list(function.arguments)) for function in kernels}

        room = f"@{DYNAMIC_MEMORY} = internal addrspace(3) global [{DYNAMIC_ROOM} x i8] undef, align 16"
        text = re.sub(rf"(?m)^@{DYNAMIC_MEMORY} = .*$", room, text)
        shared = _SHARED.findall(text)
        text = _SHARED.sub(r"@\1 = global", text)
        text = re.sub(r"(?m)^(target (triple|datalayout)|declare .*@llvm\.(nvvm|amdgcn)\.).*$", "", text)
        text = re.sub(r"(?m)^(attributes #\d+) = .*$", r"\1 = { nounwind }", text)
        text = re.sub(r"@llvm\.(nvvm|amdgcn)\.", r"@\1.", "\n".join([text, *definitions]))
        text = re.sub(r',? addrspace\(\d\)|ptx_kernel |amdgpu_kernel |syncscope\("\w+"\) ', "", text)
        module = llvm.parse_assembly(text.replace("addrspacecast", "bitcast"))
        module.verify()
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=0, jit=True
        )
        sizes = [machine.target_data.get_abi_size(module.get_global_variable(n).global_value_type) for n in shared]
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self.shared = [(self._engine.get_global_value_address(n), size) for n, size in zip(shared, sizes, strict=True)]
        self.dynamic = self._engine.get_global_value_address(DYNAMIC_MEMORY) if DYNAMIC_MEMORY in shared else 0
        self.kernels = {
            name: ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * arity)(self._engine.get_function_address(name))
            for name, arity in arities.items()
        }

    def _define(self, function: llvm.ValueRef) -> str:
        name, (result, *kinds) = function.name.removeprefix("llvm."), map(str, function.global_value_type.elements)
        head = f"define internal {result} @{name}({', '.join(f'{kind} %a{n}' for n, kind in enumerate(kinds))})"
        if name in _POSITIONS:
            address = ctypes.addressof(self.position) + 4 * _POSITIONS[name]
            return f"{head} {{\n%value = load i32, ptr inttoptr (i64 {address} to ptr)\nret i32 %value\n}}"
        lines = [f"%slots = alloca [{SLOTS} x i64], align 16"]
        for n, kind in enumerate(kinds):
            lines += [f"%s{n} = getelementptr i64, ptr %slots, i64 {n}", f"store {kind} %a{n}, ptr %s{n}"]
        hook = ctypes.cast(self._hook, ctypes.c_void_p).value
        lines.append(f"call void inttoptr (i64 {hook} to ptr)(i32 {len(self._names)}, ptr %slots)")
        lines += ["ret void"] if result == "void" else [f"%value = load {result}, ptr %slots", f"ret {result} %value"]
        self._names.append(name)
        return "\n".join([head + " {", *lines, "}"])
