"""Runs a linalg module's one public function, on fp32 and integer arrays."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np

from opgraft.common.extras import require

TO_LLVM = """builtin.module(
  func.func(refback-generalize-tensor-pad, refback-generalize-tensor-concat),
  convert-elementwise-to-linalg, func.func(tm-tensor-bufferize),
  one-shot-bufferize{copy-before-write bufferize-function-boundaries
    function-boundary-type-conversion=identity-layout-map},
  func.func(refback-munge-memref-copy, tm-tensor-to-loops, llvm-request-c-wrappers,
    refback-expand-ops-for-llvm, memref-expand),
  convert-linalg-to-loops, expand-strided-metadata, lower-affine, canonicalize,
  arith-expand{include-bf16=true}, convert-scf-to-cf, convert-math-to-llvm, convert-math-to-libm,
  convert-to-llvm, reconcile-unrealized-casts)"""


def torch_mlir_opt(*arguments):
    command = [Path(sys.executable).with_name("torch-mlir-opt"), *arguments]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[:2000]
    return run.stdout


def run_linalg(path, *arrays):
    """The function has one fp32 result."""
    ir, runtime = require("torch_mlir.ir"), require("torch_mlir.runtime")
    with ir.Context(), ir.Location.unknown():
        require("torch_mlir.dialects.torch")
        manager = require("torch_mlir.passmanager").PassManager
        # Nothing else loads the dialect `tm_tensor`.
        manager.parse("builtin.module(func.func(convert-torch-to-tmtensor))").run(
            ir.Module.create().operation
        )
        module = ir.Module.parse(path.read_text())
        functions = (op for op in module.body.operations if op.operation.name == "func.func")
        (main,) = (op for op in functions if "sym_visibility" not in op.attributes)
        name, rank = main.sym_name.value, main.type.results[0].rank
        manager.parse(TO_LLVM).run(module.operation)
        engine = require("torch_mlir.execution_engine").ExecutionEngine(module, opt_level=0)
    result = runtime.make_nd_memref_descriptor(rank, ctypes.c_float)()
    arrays = [np.ascontiguousarray(array) for array in arrays]
    descriptors = [result, *map(runtime.get_ranked_memref_descriptor, arrays)]
    engine.invoke(name, *(ctypes.pointer(ctypes.pointer(d)) for d in descriptors))
    return runtime.ranked_memref_to_numpy(ctypes.pointer(result)).copy()
