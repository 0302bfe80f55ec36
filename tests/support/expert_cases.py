"""A `routed_experts` op with operands, and its result by a plain loop in float64."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import Layer
from opgraft.ir.fused.norm import NormAttrs
from opgraft.ir.fused.routed_experts import RoutedExperts, RoutedExpertsAttrs
from opgraft.ir.quantisation import in_rows
from opgraft.ir.weights import DENSE, Quantised

GROUP = 32


@dataclass
class Case:
    tokens: int = 3
    width: int = 64
    inner: int = 32
    experts: int = 5
    top_k: int = 2
    dtype: str = "bf16"
    layout: str = "out_in"
    gated: bool = True
    bias: bool = False
    interleaved: bool = False
    clamps: bool = False
    norm: bool = False
    residual: bool = True
    weighs_input: bool = False
    outside: str = "nan"
    codes: str | None = None
    seed: int = 0

    def made(self, device="cpu", meta_only=False):
        """Its attributes and operands. `named` then has those, and `dense` each layer's stack."""
        self.device, dtype = "meta" if meta_only else device, TORCH_DTYPES[self.dtype]
        torch.manual_seed(self.seed)
        pairs, named = (self.tokens, self.top_k), {"x": self._normal(self.tokens, self.width)}
        if self.norm:
            named["norm_weight"] = 1 + self._normal(self.width) / 4
        named["ids"] = torch.randint(self.experts, pairs, device=self.device)
        named["routing_weights"] = torch.rand(pairs, device=self.device).to(dtype)
        steps = {"gate": (Step("silu", self.dtype),), "up": (), "down": ()}
        if self.clamps:
            low, high = (
                Step("at_least", self.dtype, number=-1),
                Step("at_most", self.dtype, number=1),
            )
            steps["gate"] = high, Step("swish", self.dtype, number=1.702)
            steps["up"] = low, high, Step("plus", self.dtype, number=1)
        if not self.gated:
            steps = {"up": steps["gate"], "down": ()}
        self.dense, layers = {}, []
        for role, own in steps.items():
            sizes = (self.width, self.inner) if role == "down" else (self.inner, self.width)
            format_ = self._stack(role, *sizes, named)
            layers.append(Layer(self.dtype, self.layout, self.bias, epilogue=own, format=format_))
            if self.bias:
                named[f"{role}_bias"] = self._normal(self.experts, 2 * sizes[0])[:, ::2]
        if self.residual:
            named["step0"] = self._normal(self.tokens, self.width) / 8
        self.named = named
        attrs = RoutedExpertsAttrs(
            *(self.experts, tuple(layers), self.dtype, self.dtype, self.outside),
            *(self.interleaved, self.weighs_input),
            NormAttrs(self.dtype, 1e-6, weight=True) if self.norm else None,
            (Step("add", self.dtype),) * self.residual,
        )
        return attrs, [named[name] for name in RoutedExperts.operand_names(attrs)]

    def _normal(self, *shape):
        return torch.randn(shape, device=self.device, dtype=TORCH_DTYPES[self.dtype])

    def _stack(self, role, outputs, inputs, named):
        if self.codes:
            return self._quantised(role, outputs, inputs, named)
        if role == "up" and self.gated:
            return DENSE
        count = outputs * (2 if role == "gate" else 1)
        if self.layout == "out_in":
            stack = self._normal(self.experts, count, inputs).mul_(inputs**-0.5)
        else:
            stack = self._normal(self.experts, inputs, count).mul_(inputs**-0.5).mT
        halves = (stack[:, ::2], stack[:, 1::2]) if self.interleaved else stack.chunk(2, 1)
        own = dict(zip(("gate", "up"), halves, strict=True)) if role == "gate" else {role: stack}
        self.dense |= own
        for name, part in (
            {"gate_up": stack} if self.interleaved and role == "gate" else own
        ).items():
            named[f"{name}_weight"] = part if self.layout == "out_in" else part.mT
        return DENSE

    def _quantised(self, role, outputs, inputs, named):
        rows, bits = self.experts * outputs, 4 if self.codes == "int4" else 8
        group = 4 * GROUP if inputs % (4 * GROUP) == 0 else GROUP
        codes = torch.randint(
            120, (rows, inputs * bits // 8), device=self.device, dtype=torch.uint8
        )
        codes = (codes % 64).view(torch.float8_e4m3fn) if self.codes == "fp8" else codes * 2
        scale = (
            self._normal(rows, inputs // group)
            * inputs**-0.5
            / (1 if self.codes == "fp8" else 1 << bits - 2)
        )
        named |= {f"{role}_weight": codes, f"{role}_scale": scale}
        zero = 0 if self.codes == "fp8" else 1 << bits - 1
        if rows * inputs < 1 << 22:
            values = torch.stack([codes & 15, codes >> 4], -1).flatten(1) if bits == 4 else codes
            values = (values.double() - zero) * scale.double().repeat_interleave(group, 1)
            self.dense[role] = values.view(self.experts, outputs, inputs)
        dtype = "e4m3" if self.codes == "fp8" else "uint8"
        return Quantised(in_rows((rows, inputs), dtype, bits, (1, group), zero), self.dtype)

    def exact(self):
        """For ids that are inside the stack."""
        named = {
            name: tensor.double() for name, tensor in self.named.items() if "weight" not in name
        }
        x, out = named["x"], torch.zeros_like(named["x"]) + named.get("step0", 0)
        if self.norm:
            x = F.rms_norm(x, x.shape[-1:], self.named["norm_weight"].double(), 1e-6)
        for token, ids in enumerate(self.named["ids"].tolist()):
            for expert, weight in zip(
                ids, self.named["routing_weights"][token].tolist(), strict=True
            ):

                def layer(role, row, expert=expert):
                    bias = named[f"{role}_bias"][expert] if self.bias else 0
                    return self.dense[role][expert].double() @ row + bias

                row = x[token] * (weight if self.weighs_input else 1)
                gate = layer("gate" if self.gated else "up", row)
                gate = gate.clamp(max=1) if self.clamps else gate
                inner = gate * torch.sigmoid(gate * (1.702 if self.clamps else 1))
                if self.gated:
                    inner *= layer("up", row).clamp(-1, 1) + 1 if self.clamps else layer("up", row)
                out[token] += layer("down", inner) * (1 if self.weighs_input else weight)
        return out
