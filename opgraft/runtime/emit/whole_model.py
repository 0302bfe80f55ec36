"""A whole model in MLIR. torch-mlir imports the host's graph, and we give each graft a function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from opgraft.ir.fused import FusedOp
from opgraft.kernels.mlir.expansion import function_for
from opgraft.options import require_known
from opgraft.report import Report
from opgraft.runtime.emit.folder import Emitted, Folder
from opgraft.runtime.extras import require

_AFTER_TORCH = {"torch": [], "linalg": ["torch-backend-to-linalg-on-tensors-backend-pipeline"]}
_FORBIDS_CALLS = "torch-verify-linalg-on-tensors-backend-contract"
"""This last check is left out. A Torch op that is not lowered fails in the pass before it."""
_OPSET = "torch.onnx_meta.opset_version"
"""The conversion from ONNX asks it of every function."""


class WholeModel:
    def __init__(self, dialect: str) -> None:
        require_known("dialect", [dialect := str(dialect).lower()], _AFTER_TORCH)
        self._dialect, self._ir = dialect, require("torch_mlir.ir")
        self._names: dict[str, str] = {}
        self._counts = Counter[str]()
        self.context = self._ir.Context()
        require("torch_mlir.dialects.torch").register_dialect(self.context)

    def name_for(self, op: FusedOp[Any]) -> str:
        """That of its function, which ops with the same types and schedule share."""
        text = function_for(op, "NAME")
        if text not in self._names:
            self._names[text] = f"opgraft_{op.pattern()}_{self._counts[op.pattern()]}"
            self._counts[op.pattern()] += 1
        return self._names[text]

    def write(
        self,
        module: Any,
        placeholder: Callable[[Any], tuple[str, list[Any], list[Any]] | None],
        to_torch: str,
        report: Report,
        folder: Folder,
    ) -> Emitted:
        """`placeholder` knows a graft by its `torch.operator`: its function, operands and results.

        `to_torch` is the pipeline that makes the rest of the imported graph plain Torch ops.
        """
        ir, foreign = self._ir, list[Any]()

        def collect(op: Any) -> Any:
            foreign.extend([op] * (op.name == "torch.operator"))
            return ir.WalkResult.ADVANCE

        with self.context, ir.Location.unknown():
            module.operation.walk(collect)
            texts = (text.replace("@NAME", f"@{name}") for text, name in self._names.items())
            written, functions = ir.Module.parse("\n".join(texts)), {}
            main = module.body.operations[0].attributes
            for function in list(written.body.operations):
                if _OPSET in main:
                    function.attributes[_OPSET] = main[_OPSET]
                module.body.append(function)
                functions[function.sym_name.value] = function
            for op in foreign:
                if graft := placeholder(op):
                    self._call(op, functions[graft[0]], *graft[1:])
            passes = ", ".join([to_torch, *_AFTER_TORCH[self._dialect]])
            manager = require("torch_mlir.passmanager").PassManager
            spelled_out = str(manager.parse(f"builtin.module({passes})"))
            try:
                manager.parse(spelled_out.replace(f",{_FORBIDS_CALLS}", "")).run(module.operation)
            except ir.MLIRError as error:
                cause = error.error_diagnostics[0].message if error.error_diagnostics else error
                raise ValueError(
                    f"torch-mlir cannot lower this model to {self._dialect}: {cause!s:.400}"
                ) from None
            return folder.write({"model.mlir": module.operation.get_asm().encode()}, [], report)

    def _call(self, op: Any, function: Any, operands: list[Any], results: list[Any]) -> None:
        """The importer may know more or less of a shape than we do."""
        create = self._ir.Operation.create

        def as_type(value: Any, type_: Any) -> Any:
            if value.type == type_:
                return value
            return create("torch.tensor_static_info_cast", [type_], [value]).result

        with self._ir.InsertionPoint(op):
            arguments = list(map(as_type, operands, function.type.inputs))
            callee = {"callee": self._ir.FlatSymbolRefAttr.get(function.sym_name.value)}
            call = create("func.call", list(function.type.results), arguments, callee)
            for old, new in zip(results, call.results, strict=True):
                old.replace_all_uses_with(as_type(new, old.type))
        for user in [use.owner for result in op.results for use in result.uses]:
            user.erase()
        op.erase()
