"""LLVM itself, through llvmlite: from the text of a module to an optimised one."""

from __future__ import annotations

import ctypes
from typing import Any

from contract.backends.locking import once


@once
def llvm() -> Any:
    """llvmlite's binding. It loads at the first kernel, to keep `import contract` quick."""
    import llvmlite.binding as binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def optimised(text: str, machine: Any, *, lightly: bool = False) -> Any:
    """The parsed and optimised module. Kernels come vectorised and unrolled, so O1 is enough.

    `lightly` runs only three passes. On CPU they give the same speed, and halve the time to a
    first result.
    """
    # A context keeps every constant that it has met, so each module gets its own.
    module = llvm().parse_assembly(text, llvm().create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm().create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm().create_pass_builder(machine, options)
    manager = llvm().create_new_module_pass_manager()
    if lightly and hasattr(manager, "add_sroa_pass"):  # llvmlite 0.44 lacks it.
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
        manager.add_loop_rotate_pass()
    else:
        manager = passes.getModulePassManager()
    manager.run(module, passes)
    return module


def emit_object(module: Any, machine: Any) -> bytes:
    """Like `machine.emit_object(module)`, but threads may do this side by side.

    llvmlite puts one lock round all of LLVM, which is safe without it as long as each thread has
    its own context and its own machine.
    """
    from llvmlite.binding import ffi

    unlocked = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    if unlocked is None:
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as error:
        if not (buffer := unlocked(machine, module, True, error)):
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
