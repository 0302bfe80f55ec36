"""A gated MLP for an engine that sums in banks (PSUM) and stages operands in a buffer (SBUF).

For each token tile, the gate and then the up projection are summed a group of channel tiles at a
time. A group is drained into the buffer before the next one takes its banks.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.ir import SSAValue

from opgraft.declarations.linear import BankGroups
from opgraft.declarations.views import Matrix
from opgraft.ir.fused import epilogue
from opgraft.ir.fused.linear import GatedMlpAttrs
from opgraft.ir.schedule import Schedule
from opgraft.ir.types import ELEMENT_TYPES
from opgraft.kernels.instances import filled
from opgraft.kernels.mlir.text import Scalars, schedule_attribute

ENTRY, OBSERVER = "gated_mlp", "observe"
_CHANNELS = """\
%channel = affine.apply affine_map<(f, t) -> ((f + t) * $values)>(%first_tile, %tile)
%channels = affine.min affine_map<(c) -> ($values, $outputs - c)>(%channel)"""
_BANK = """\
%row = arith.muli %subtile, %partitions : index
%rows = affine.min affine_map<(r)[n] -> ($partitions, n - r)>(%row)[%tokens]
%first_bank = arith.muli %subtile, %count : index
%bank = arith.addi %first_bank, %tile : index
%sums = memref.subview %psum[%bank, 0, 0] [1, %rows, %channels] [1, 1, 1]
  : $psum to $sums"""


class Event(enum.IntEnum):
    """An audited program calls `OBSERVER(event, a, b, c, d)`."""

    CLAIM = 0
    DRAIN = 1
    """For these two, `a` is the bank."""
    LOAD = 2
    """Of a weight tile: the first token, the layer, and the first output and input channel."""


_PROGRAM = """\
func.func @$entry($arguments)
    attributes {llvm.emit_c_interface, opgraft.schedule = $schedule} {
  %zero = arith.constant 0.0 : f32
$constants
  %psum = memref.alloc() : $psum
  %sbuf_tokens = memref.alloc() : $sbuf_tokens
  %sbuf_weights = memref.alloc() : $sbuf_weights
  %sbuf_drained = memref.alloc() : $sbuf_drained
  %all_tokens = memref.dim %x, %c0 : $x
  scf.for %first_token = %c0 to %all_tokens step %tile_tokens {
    %tokens = affine.min affine_map<(t)[n] -> ($tile_tokens, n - t)>(%first_token)[%all_tokens]
    %subtiles = arith.ceildivui %tokens, %partitions : index
    %x_tile = memref.subview %x[%first_token, 0] [%tokens, $hidden] [1, 1] : $x to $x_tile
    %x_staged = memref.subview %sbuf_tokens[%c0, 0] [%tokens, $hidden] [1, 1]
      : $sbuf_tokens to $x_tile
    linalg.copy ins(%x_tile : $x_tile) outs(%x_staged : $x_tile)
$layers
    %product = memref.subview %sbuf_drained[%c0, 0] [%tokens, $outputs] [1, 1]
      : $sbuf_drained to $product
    %out_tile = memref.subview %out[%first_token, 0] [%tokens, $outputs] [1, 1] : $out to $out_tile
    linalg.copy ins(%product : $product) outs(%out_tile : $out_tile)
  }
  memref.dealloc %psum : $psum
  memref.dealloc %sbuf_tokens : $sbuf_tokens
  memref.dealloc %sbuf_weights : $sbuf_weights
  memref.dealloc %sbuf_drained : $sbuf_drained
  return
}
"""
_LAYER = """
    // $title
    scf.for %first_tile = %c0 to %tiles step %group_width {
      %count = affine.min affine_map<(t) -> ($group_width, $tiles - t)>(%first_tile)
      scf.for %tile = %c0 to %count step %c1 {
        $channels
        scf.for %subtile = %c0 to %subtiles step %c1 {
          $bank$claimed
          linalg.fill ins(%zero : f32) outs(%sums : $sums)
        }
      }
      scf.for %k = %c0 to %hidden step %partitions {
        %depth = affine.min affine_map<(k) -> ($partitions, $hidden - k)>(%k)
        scf.for %tile = %c0 to %count step %c1 {
          $deeper_channels
          %stored = memref.subview %$weight$weight_tile [1, 1] : $weight_type to $stored
          %rhs = memref.subview %sbuf_weights[%c0, 0] [%depth, %channels] [1, 1]
            : $sbuf_weights to $rhs
          $load ins(%stored : $stored) outs(%rhs : $rhs)$permutation$loaded
          scf.for %subtile = %c0 to %subtiles step %c1 {
            $deeper_bank
            %lhs = memref.subview %sbuf_tokens[%row, %k] [%rows, %depth] [1, 1]
              : $sbuf_tokens to $lhs
            linalg.matmul ins(%lhs, %rhs : $lhs, $rhs) outs(%sums : $sums)
          }
        }
      }
      scf.for %tile = %c0 to %count step %c1 {
        $channels
        scf.for %subtile = %c0 to %subtiles step %c1 {
          $bank
          %kept = memref.subview %sbuf_drained[%row, %channel] [%rows, %channels] [1, 1]
            : $sbuf_drained to $kept
          linalg.generic {
            indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>],
            iterator_types = ["parallel", "parallel"]
          } ins(%sums : $sums) outs(%kept : $kept) {
          ^drain(%sum: f32, %gate: $drained):
            %i = linalg.index 0 : index
            %j = linalg.index 1 : index
            %token = affine.apply affine_map<(t, r, i) -> (t + r + i)>(%first_token, %row, %i)
            %column = arith.addi %channel, %j : index
            $drain
          }$released
        }
      }
    }
"""


@dataclass(frozen=True)
class Program:
    """It takes the operands and then the result, as contiguous matrices with any token count."""

    attrs: GatedMlpAttrs
    kernel: BankGroups
    matrices: Mapping[str, Matrix]

    @property
    def partitions(self) -> int:
        return self.kernel.tile[0] // self.kernel.subtiles

    @property
    def bank_values(self) -> int:
        return self.kernel.tile[1] // self.kernel.group_width

    def type_of(self, name: str) -> str:
        matrix = self.matrices[name]
        is_fixed = name.endswith("weight") or (name not in ("x", "out") and matrix.rows == 1)
        return _memref(matrix.dtype, matrix.rows if is_fixed else "?", matrix.cols)

    def source(self, audited: bool = False) -> str:
        fields = self._fields()
        named = ("tile_tokens", "partitions", "hidden", "tiles", "group_width")
        constants = {"c0": 0, "c1": 1, "c2": 2, **{name: fields[name] for name in named}}
        observer = f"func.func private @{OBSERVER}(index, index, index, index, index)"
        return f"{observer} attributes {{llvm.emit_c_interface}}\n" * audited + filled(
            _PROGRAM,
            **fields,
            entry=ENTRY,
            arguments=", ".join(f"%{name}: {self.type_of(name)}" for name in self.matrices),
            schedule=schedule_attribute(Schedule("mlir", (self.kernel.variant,))),
            constants="\n".join(
                f"  %{name} = arith.constant {value} : index" for name, value in constants.items()
            ),
            layers="".join(self._layer(index, fields, audited) for index in range(2)),
        )

    @property
    def _drained_dtype(self) -> str:
        """It holds the gate, and then the product."""
        same = self.attrs.layers[0].result_dtype == self.attrs.dtype
        return self.attrs.dtype if same else "fp32"

    def _fields(self) -> dict[str, object]:
        x, weight, out = (self.matrices[name] for name in ("x", "weight", "out"))
        height, values, drained = self.kernel.tile[0], self.bank_values, self._drained_dtype
        return {
            "tile_tokens": height,
            "partitions": self.partitions,
            "values": values,
            "group_width": self.kernel.group_width,
            "hidden": x.cols,
            "outputs": out.cols,
            "tiles": math.ceil(out.cols / values),
            "x": self.type_of("x"),
            "out": self.type_of("out"),
            "drained": ELEMENT_TYPES[drained].mlir,
            "psum": _memref("fp32", self.kernel.banks, self.partitions, values),
            "sbuf_tokens": _memref(x.dtype, height, x.cols),
            "sbuf_weights": _memref(weight.dtype, self.partitions, values),
            "sbuf_drained": _memref(drained, height, out.cols),
            "x_tile": _view(x.dtype, x.cols, x.cols),
            "product": _view(drained, out.cols, out.cols),
            "out_tile": _view(out.dtype, out.cols, out.cols),
            "lhs": _view(x.dtype, x.cols),
            "rhs": _view(weight.dtype, values),
            "sums": _view("fp32", values),
            "kept": _view(drained, out.cols),
        }

    def _layer(self, index: int, fields: Mapping[str, object], audited: bool) -> str:
        name, out_in = self.attrs.names[index].weight, self.attrs.layers[index].in_axis == 1
        weight = self.matrices[name]
        channels, bank = filled(_CHANNELS, **fields), filled(_BANK, **fields)
        corner = "[%channel, %k]" if out_in else "[%k, %channel]"
        sizes = "[%channels, %depth]" if out_in else "[%depth, %channels]"

        def event(kind: Event, *values: str) -> str:
            arguments = ", ".join([f"%c{kind.value}", *values, *["%c0"] * (4 - len(values))])
            call = f"func.call @{OBSERVER}({arguments}) : ({', '.join(['index'] * 5)}) -> ()"
            return f"\n{' ' * 10}{call}" * audited

        return filled(
            _LAYER,
            **fields,
            title=("The gate", "The up projection, which multiplies the gate in place")[index],
            channels=_indented(channels, 8),
            deeper_channels=_indented(channels, 10),
            bank=_indented(bank, 10),
            deeper_bank=_indented(bank, 12),
            weight=name,
            weight_type=self.type_of(name),
            weight_tile=f"{corner} {sizes}",
            stored=_view(weight.dtype, weight.cols),
            load="linalg.transpose" if out_in else "linalg.copy",
            permutation=" permutation = [1, 0]" * out_in,
            drain=_indented("\n".join(self._drain(index)), 12),
            claimed=event(Event.CLAIM, "%bank"),
            loaded=event(Event.LOAD, "%first_token", f"%c{index}", "%channel", "%k"),
            released=event(Event.DRAIN, "%bank"),
        )

    def _drain(self, index: int) -> list[str]:
        """What becomes of one sum."""
        layer, names, scalars = self.attrs.layers[index], self.attrs.names[index], Scalars()
        build, drained = scalars.build, self._drained_dtype

        def loaded(name: str) -> SSAValue:
            matrix = self.matrices[name]
            row = "%token" if matrix.rows > 1 else "%c0"
            column = "%column" if matrix.cols > 1 else "%c0"
            load = f"memref.load %{name}[{row}, {column}] : {self.type_of(name)}"
            scalars.lines.append(f"%{name}_here = {load}")
            return build.cast(scalars.given(f"%{name}_here", matrix.dtype), "fp32")

        value = build.mul(scalars.given("%sum", "fp32"), layer.alpha)
        if names.addend:
            value = build.add(value, build.mul(loaded(names.addend), layer.beta))
        operands = [loaded(name) if name else None for name in names.steps]
        value = epilogue.expand(build, build.cast(value, layer.dtype), layer.epilogue, operands, -1)
        if index:
            gate = build.cast(scalars.given("%gate", drained), "fp32")
            value = build.cast(build.mul(gate, build.cast(value, "fp32")), self.attrs.dtype)
        result = scalars.names[build.cast(value, drained)]
        return [*scalars.lines, f"linalg.yield {result} : {ELEMENT_TYPES[drained].mlir}"]


def instantiate(
    attrs: GatedMlpAttrs, kernel: BankGroups, matrices: Mapping[str, Matrix]
) -> Program:
    return Program(attrs, kernel, matrices)


def _memref(dtype: str, *shape: int | str) -> str:
    return f"memref<{'x'.join(map(str, shape))}x{ELEMENT_TYPES[dtype].mlir}>"


def _view(dtype: str, row_stride: int, cols: int | str = "?") -> str:
    return f"memref<?x{cols}x{ELEMENT_TYPES[dtype].mlir}, strided<[{row_stride}, 1], offset: ?>>"


def _indented(text: str, columns: int) -> str:
    return text.replace("\n", "\n" + " " * columns)
