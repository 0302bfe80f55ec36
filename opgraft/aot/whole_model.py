"""A whole model in MLIR. torch-mlir imports the host's graph, and we give each graft a function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from opgraft.aot.folder import Emitted, Folder
from opgraft.common.extras import require
from opgraft.ir.fused import FusedOp
from opgraft.kernels.mlir.expansion import function_for
from opgraft.pipeline.options import require_known
from opgraft.report import Report

_TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_FORBIDS_CALLS = "torch-verify-linalg-on-tensors-backend-contract"
"""This last check is left out. A Torch op that is not lowered fails in the pass before it."""
_OPSET = "torch.onnx_meta.opset_version"
"""The conversion from ONNX asks it of every function."""


class WholeModel:
    def __init__(self, dialect: str) -> None:
        require_known("dialect", [dialect := str(dialect).lower()], ("torch", "linalg"))
        self._dialect, self._ir = dialect, require("torch_mlir.ir")
        self._names: dict[str, str] = {}
        self._counts = Counter[str]()
        self.context = self._ir.Context()
        require("torch_mlir.dialects.torch").register_dialect(self.context)

    def name_for(self, op: FusedOp[Any]) -> str:
        """The name of its function, which ops with the same types and schedule share."""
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
        with self.context, self._ir.Location.unknown():
            texts = (text.replace("@NAME", f"@{name}") for text, name in self._names.items())
            main, functions = module.body.operations[0].attributes, self._added(module, texts)
            for function in functions.values() if _OPSET in main else ():
                function.attributes[_OPSET] = main[_OPSET]
            for op in self._ops_of(module):
                if op.name == "torch.operator" and (graft := placeholder(op)):
                    self._call(op, functions[graft[0]], *graft[1:])
            self._run(to_torch, module)
            if self._dialect == "linalg":
                self._to_linalg(module)
            return folder.write({"model.mlir": module.operation.get_asm().encode()}, [], report)

    def _to_linalg(self, module: Any) -> None:
        self._run(_TO_LINALG, self._ir.Module.create())  # Nothing else loads the dialect `torch_c`.
        views = filter(_is_dynamic_view, self._ops_of(module))
        named = {f"view{index}": view for index, view in enumerate(views)}
        texts = (_view_function(view, name) for name, view in named.items())
        for name, function in self._added(module, texts).items():
            view = named[name]
            self._call(view, function, _view_operands(view), [view.result])
        self._run(f"inline, {_TO_LINALG}", module)

    def _run(self, passes: str, module: Any) -> None:
        manager = require("torch_mlir.passmanager").PassManager
        spelled_out = str(manager.parse(f"builtin.module({passes})"))
        try:
            manager.parse(spelled_out.replace(f",{_FORBIDS_CALLS}", "")).run(module.operation)
        except self._ir.MLIRError as error:
            cause = error.error_diagnostics[0].message if error.error_diagnostics else str(error)
            if "legalize operation 'torch.constant." in cause:
                # It has stopped at an argument of the op that it lacks.
                left = {op.name for op in self._ops_of(module) if _computes_tensor(op)}
                cause = f"it has no rule for {', '.join(sorted(left))}" if left else cause
            refusal = f"torch-mlir cannot lower this model to {self._dialect}: {cause:.400}"
            raise ValueError(refusal) from None

    def _ops_of(self, module: Any) -> list[Any]:
        found = list[Any]()

        def collect(op: Any) -> Any:
            found.append(op)
            return self._ir.WalkResult.ADVANCE

        module.operation.walk(collect)
        return found

    def _added(self, module: Any, texts: Iterable[str]) -> dict[str, Any]:
        """Appends functions, and returns them by name."""
        parsed = self._ir.Module.parse("\n".join(texts))
        functions = {function.sym_name.value: function for function in parsed.body.operations}
        for function in functions.values():
            module.body.append(function)
        return functions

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


def _computes_tensor(op: Any) -> bool:
    return op.name.startswith("torch.") and any("vtensor<" in str(r.type) for r in op.results)


def _is_dynamic_view(op: Any) -> bool:
    values = (op.operands[0], op.result) if op.name == "torch.aten.view" else ()
    return any("?" in str(value.type) for value in values)


def _view_operands(view: Any) -> list[Any]:
    """The tensor, and then each size."""
    tensor, sizes = view.operands
    if getattr(sizes.owner, "name", "") != "torch.prim.ListConstruct":
        raise ValueError("torch-mlir cannot lower a reshape whose rank is not known in advance")
    return [tensor, *sizes.owner.operands]


def _view_function(view: Any, name: str) -> str:
    """Lowers a `view` of a dynamic tensor. It takes `_view_operands(view)`. One size may be -1.

    torch-mlir guesses which dynamic axes merge or split, and takes `[?, ?, c] -> [?, c]` to mean
    that the second axis is 1. Its result is then wrong, with no error.
    """
    source, result, rank = view.operands[0].type, view.result.type, len(_view_operands(view)) - 1
    axes, shape = range(rank), f"tensor<{rank}xi64>"
    lines = [
        f"func.func private @{name}(%x: {source}",
        *(f", %asked{axis}: !torch.int" for axis in axes),
        f") -> {result} {{",
        f"%count = torch.aten.numel %x : {source} -> !torch.int",
        "%elements = torch_c.to_i64 %count",
        "%free = arith.constant -1 : i64",
        "%product0 = arith.constant 1 : i64",
    ]
    for axis in axes:
        lines += [
            f"%given{axis} = torch_c.to_i64 %asked{axis}",
            f"%is_free{axis} = arith.cmpi eq, %given{axis}, %free : i64",
            f"%factor{axis} = arith.select %is_free{axis}, %product0, %given{axis} : i64",
            f"%product{axis + 1} = arith.muli %product{axis}, %factor{axis} : i64",
        ]
    lines += [
        f"%divisor = arith.maxsi %product{rank}, %product0 : i64",
        "%rest = arith.divsi %elements, %divisor : i64",
        *(f"%size{axis} = arith.select %is_free{axis}, %rest, %given{axis} : i64" for axis in axes),
    ]
    before, after = _builtin(source), _builtin(result)
    lines += [
        f"%shape = tensor.from_elements {', '.join(f'%size{axis}' for axis in axes)} : {shape}",
        f"%before = torch_c.to_builtin_tensor %x : {source} -> {before}",
        f"%after = tensor.reshape %before(%shape) : ({before}, {shape}) -> {after}",
        f"%result = torch_c.from_builtin_tensor %after : {after} -> {result}",
        f"return %result : {result}\n}}",
    ]
    return "\n".join(lines)


def _builtin(type_: Any) -> str:
    """`!torch.vtensor<[?,7],si64>` becomes `tensor<?x7xi64>`."""
    sizes, _, element = str(type_).removeprefix("!torch.vtensor<[")[:-1].partition("],")
    element = element[1:] if element.startswith(("si", "ui")) else element
    return f"tensor<{'x'.join([*filter(None, sizes.split(',')), element])}>"
