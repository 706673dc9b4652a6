"""Running passes on IR text."""

from mlir import ir

from emitters.values.builder import new_context


def after(text, *passes):
    with new_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        for run in passes:
            run(module)
            module.operation.verify()
        return str(module)
