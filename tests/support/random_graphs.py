"""Random models made of the dense patterns and their near misses, in random spellings.

A model is Python source, so that a failure can be read. `python tests/support/random_graphs.py
FIRST LAST HOST...` checks a range of seeds on the hosts of both_hosts.py.
"""

import random
import sys
from collections import Counter

import torch
import torch.nn.functional as F
from both_hosts import Model, judged

TWISTS = ("axis", "constant", "order", "user", "write")
PATTERNS = {"router": "linear", "norm_after_a_layer": "rms_norm"}
MORE_BLOCKS = 3000


class Graph:
    """Each block turns `x`, of shape [batch, tokens, width], into another such `x`."""

    def __init__(self, seed, for_onnx):
        self.seed, self.random, self.for_onnx = seed, random.Random(seed), for_onnx
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.pick(torch.float32, torch.float32, torch.bfloat16, torch.float16)
        self.width = self.pick(8, 16, 24, 40)
        # As many tokens as channels let a wrong axis fit.
        self.shape = self.pick(1, 2), self.pick(1, 3, 8, 19, self.width), self.width
        self.lines, self.weights, self.outputs = [], {}, ["x"]
        self.planted, self.plain = Counter(), Counter()
        """The sites of each pattern, and those of them that have no twist."""
        blocks = [self.linear, self.rms_norm, self.rope, self.gated_mlp, self.pointwise_conv]
        blocks += [self.router] * (self.dtype != torch.float32)
        # The seeds below this keep the graphs that they are known for.
        if seed >= MORE_BLOCKS:
            blocks += [self.layer_norm, self.norm_after_a_layer] * 2
            blocks += [self.decode_attention] * 3 * (not for_onnx and self.shape[1] <= 16)
        for _ in range(self.pick(1, 2, 3, 4)):
            block, self.twist = self.pick(*blocks), self.pick(*[None] * 5, *TWISTS)
            self.add("r = x")
            block()
            # A router whose result is rounded at once is a linear layer like any other.
            pattern = PATTERNS.get(block.__name__, block.__name__)
            self.planted[pattern] += 1
            self.plain[pattern] += not self.twist
            self.add(self.pick("pass", "pass", "x = x + r", "x = r + x", "x = x.tanh()"))

    @property
    def source(self):
        lines = [*self.lines, f"return {', '.join(self.outputs)},"]
        return "\n    ".join([f"def forward({', '.join(['x', *self.weights])}):", *lines])

    def model_and_input(self):
        scope = {"torch": torch, "F": F, "dtype": self.dtype}
        exec(self.source, scope)
        x = torch.randn(self.shape, generator=self.generator) * self.pick(1, 1, 0.02, 5)
        return Model(scope["forward"], **self.weights), x.to(self.dtype)

    def pick(self, *choices):
        return self.random.choice(choices)

    def newer(self, *choices):
        return choices * (self.seed >= MORE_BLOCKS)

    def spelled(self, *spellings, **twisted):
        """One of `spellings`, or once in a block, one of those given for its twist."""
        if self.twist in twisted and self.pick(True, True, False):
            spellings, self.twist = twisted[self.twist], "spent"
        return self.pick(*spellings)

    def either_order(self, first, operator, second):
        return f"({f' {operator} '.join(self.random.sample([first, second], 2))})"

    def weight(self, *shape, dtype=None, scale=1):
        name = f"w{len(self.weights)}"
        values = torch.randn(shape, generator=self.generator) * scale
        self.weights[name] = values.to(dtype or self.dtype)
        return name

    def add(self, line):
        self.lines += [line] * (line != "pass")

    def meddle(self, *inner):
        """With one of a block's values, between two of its steps."""
        value = self.pick(*inner)
        if self.twist == "user":
            self.outputs.append(name := f"kept{len(self.outputs)}")
            self.add(f"{name} = {self.pick(value, f'-{value}', f'{value}.sum(-1)')}")
        elif self.twist == "write":
            views = [f"{value}[..., :1] *= 1.5", f"{value}[0] += 0.25", f"{value} *= 0.5"]
            self.add(self.pick(*views, *[f"{value}.transpose(0, 1).mul_(2)"] * (not self.for_onnx)))

    def product(self, x, outputs, dtype=None, upcast="", out_in=None):
        scale, depth = self.width**-0.5, self.width
        out_in = self.pick(True, False) if out_in is None else out_in
        shape = (outputs, depth) if out_in else (depth, outputs)
        w = self.weight(*shape, dtype=dtype, scale=scale) + upcast
        bias = self.weight(outputs, dtype=dtype) + upcast
        flat = f"{x}.reshape(-1, {depth})"
        back = f".reshape({x}.shape[0], -1, {outputs})"
        if out_in:
            return self.pick(
                f"F.linear({x}, {w})",
                f"F.linear({x}, {w}, {bias})",
                f"({x} @ {w}.T)",
                f"torch.einsum('btk,nk->btn', {x}, {w})",
            )
        return self.pick(
            f"({x} @ {w})",
            self.either_order(f"{x} @ {w}", "+", bias),
            f"torch.addmm({bias}, {flat}, {w}){back}",
            f"torch.addmm({bias}, {flat}, {w}, alpha=0.5, beta=-2){back}",
        )

    def activation(self, x):
        return self.spelled(
            f"F.silu({x})",
            self.either_order(x, "*", f"torch.sigmoid({x})"),
            f"({x} / (1 + torch.exp(-{x})))",
            f"F.gelu({x})",
            f"(0.5 * {x} * (1 + torch.erf({x} / 2**0.5)))",
            f"F.gelu({x}, approximate='tanh')",
            f"(0.5 * {x} * (1 + torch.tanh(0.7978845608028654 * ({x} + 0.044715 * {x}**3))))",
            f"F.relu({x})",
            f"F.hardswish({x})",
            *self.newer(
                f"F.relu({x}).square()",
                f"torch.where({x} > 0, {x}, 0)",
                f"torch.where({x} < 0, {x} * 0.125, {x})",
            ),
            constant=[
                f"({x} * torch.sigmoid(1.702 * {x}))",
                f"(0.5 * {x} * (1 + torch.erf({x} * 0.72)))",
                f"(0.5 * {x} * (1 + torch.tanh(0.7978845608028654 * ({x} + 0.046 * {x}**3))))",
                f"F.silu({x}.clamp(max=1.5))",
                f"torch.where({x} > 0.25, {x}, 0)",
            ],
        )

    def epilogue(self, *per_channel):
        for _ in range(self.pick(0, 0, 1, 2)):
            vector = self.weight(*per_channel)
            step = self.spelled(
                self.activation("y"),
                self.either_order("y", self.pick("+", "*"), vector),
                f"y - {vector}",
                self.either_order("y", "*", "0.375"),
                axis=[f"y {op} y.mean({axis}, keepdim=True)" for op in "+*" for axis in (1, 2)],
                order=[f"{vector} - y", f"{vector} / (2 + y * y)"],
            )
            self.add(f"y = {step}")

    def linear(self):
        self.add(f"y = {self.product('x', self.width)}")
        self.meddle("y", "x")
        self.epilogue(self.width)
        sibling = f"y + {self.product('x', self.width)}.tanh()"
        self.add(f"x = {self.pick('y', 'y', sibling)}")

    def router(self):
        stored = self.pick(torch.float32, self.dtype)
        self.add("h = x.float()")
        self.add(f"y = {self.product('h', self.width, stored, '.float()')}")
        self.meddle("y", "h")
        scores = self.spelled("y.softmax(-1)", "y.sigmoid()", axis=["y.softmax(1)"])
        self.add(f"x = ({self.spelled(scores, order=['1 - y'], constant=['y * 1.002'])}).to(dtype)")

    def rms_norm(self):
        upcast, width = self.pick(True, True, False), self.width
        self.add(f"h = {self.pick('x', 'x + x.flip(1)')}")
        self.add("h = h.float()" if upcast else "pass")
        squares = self.spelled(
            *("(h * h)", "h.pow(2)", "(h**2)", "h.square()"),
            constant=["h.abs().pow(2.001)", "h.pow(4)"],
        )
        inverse = [f"{squares}.sum(-1, keepdim=True) * {1 / width}"]
        mean = self.spelled(
            f"{squares}.mean(-1, keepdim=True)",
            f"{squares}.mean(2).unsqueeze(-1)",
            f"{squares}.sum(-1, keepdim=True) / {width}",
            *inverse * (upcast or width in (8, 16)),  # An export in 16 bits would round it.
            axis=[f"{squares}.mean({axes}, keepdim=True)" for axes in (0, 1, (1, 2), (0, 2))],
            constant=[f"{squares}.sum(-1, True) / {width - 1}"],
        )
        self.add(f"m = {mean}")
        self.meddle("m", "h")
        total = self.either_order("m", "+", self.pick("1e-4", "1e-3", "0.25"))
        normed = self.spelled(
            self.either_order("h", "*", f"torch.rsqrt{total}"),
            self.either_order("h", "*", f"{total}.pow(-0.5)"),
            self.either_order("h", "*", f"(1 / {total}.sqrt())"),
            f"(h / {total}.sqrt())",
            constant=[f"(h * {total}.pow(-0.49))"],
            order=[
                f"({total}.sqrt() / (h * h + 1))",
                f"(h * {total}.sqrt())",
                "(h / (m.sqrt() + 1))",
            ],
        )
        w, wide = self.weight(width), self.weight(width, dtype=torch.float32)
        scaled = self.pick(
            f"{normed}.to(dtype)",
            self.either_order(f"{normed}.to(dtype)", "*", w),
            self.either_order(f"{normed}.to(dtype)", "*", f"(1 + {w})"),
            f"{self.either_order(normed, '*', wide)}.to(dtype)",
            f"({normed} * (1 + {w}.float())).to(dtype)",
            f"{normed}.to(dtype) * {self.weight(1, 1, 1)}",
        )
        self.add(f"x = {scaled}")

    def layer_norm(self):
        width, eps = self.width, self.pick("1e-4", "0.25")
        w, b = self.weight(width), self.weight(width)
        self.add(f"h = {self.pick('x', 'x + x.flip(1)')}")
        if not self.twist and self.pick(True, False):
            self.add(f"x = F.layer_norm(h, [{width}], {w}, {self.pick(b, 'None')}, {eps})")
            return
        axis = self.spelled(-1, 2, axis=[1, 0])
        self.add(f"h = h.float(); c = h - h.mean({axis}, keepdim=True)")
        self.add(f"m = {self.pick('(c * c)', 'c.pow(2)')}.mean({axis}, keepdim=True)")
        if self.twist == "user":
            self.meddle("m", "c", "h")
        normed = self.spelled(
            self.either_order("c", "*", f"torch.rsqrt(m + {eps})"),
            f"(c / (m + {eps}).sqrt())",
            constant=["(c / (m.sqrt() + 0.5))"],
            order=[f"(h * torch.rsqrt(m + {eps}))"],
        )
        scaled = self.either_order(normed, "*", w)
        self.add(
            self.pick(f"x = ({scaled} + {b}).to(dtype)", f"x = {normed}.to(dtype) * {w} + {b}")
        )

    def norm_after_a_layer(self):
        self.add(f"y = {self.product('x', self.width)}.float()")
        self.add("y = (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 0.25)).to(dtype)")
        self.add(f"y = y * {self.weight(self.width)}")
        self.meddle("y", "x")
        self.add(f"x = {self.either_order('x', '+', 'y')}")
        self.add(self.pick("pass", f"x = x * {self.weight(1)}"))

    def decode_attention(self):
        """Its caches are weights that it does not change, so the check may run it again."""
        (batch, tokens, width), length = self.shape, self.pick(20, 70)
        heads, groups = self.pick((1, 1), (2, 1), (2, 2))
        head = width // heads
        self.add(f"q = x.contiguous().reshape({batch}, {tokens}, {heads}, {head}).transpose(1, 2)")
        keys, values = (self.weight(batch, groups, length, head) for _ in "kv")
        self.add(f"k, v = q[:, :{groups}] * 0.5, q[:, :{groups}].tanh()")
        self.add(f"p = torch.arange({tokens}, device=x.device) + {self.pick(0, 2)}")
        self.add(f"rows = torch.arange({batch}, device=x.device)[:, None]")
        write = self.spelled(
            "{0}.index_copy(2, p, {1})",
            "{0}.scatter(2, by_row[:, None, :, None].expand_as({1}), {1})",
            *["{0}"] * (not self.twist),
            order=["{0}.index_add(2, p, {1})"],
        )
        self.add("by_row = p + rows")
        self.add(f"k, v = {write.format(keys, 'k')}, {write.format(values, 'v')}")
        self.add(f"k, v = (c.repeat_interleave({heads // groups}, 1) for c in (k, v))")
        self.add(f"sees = torch.arange({length}, device=x.device) <= by_row[:, None, :, None] + 1")
        # On a GPU, torch pads other widths for flash attention, which is a near miss.
        if self.twist in (None, "spent") and self.pick(True, False) and head % 8 == 0:
            self.add(f"y = F.scaled_dot_product_attention(q, k, v, {self.pick('sees', 'None')})")
        else:
            self.add(f"s = {self.pick('q @ k.mT * 0.3', '(q @ k.mT / 8).tanh() * 2')}")
            weights = self.spelled(
                "s.masked_fill(~sees, -torch.inf).softmax(-1)",
                constant=["s.masked_fill(~sees, -2.0).softmax(-1)"],
                axis=["s.softmax(1)", "s.softmax(2)"],
            )
            self.add(f"s = {weights}")
            self.meddle("s")
            self.add("y = s @ v")
        self.add("x = y.transpose(1, 2).flatten(2)")

    def rope(self):
        heads = self.pick(1, 2)
        head, dtype = self.width // heads, self.pick(self.dtype, self.dtype, torch.float32)
        turned = self.pick(head, head, *[head - 4] * (head > 4))
        half, start = turned // 2, self.pick(0, head - turned)
        self.add(f"q = (x * 1.5).reshape(x.shape[0], -1, {heads}, {head})")
        self.add(f"t = q[..., {start}:{start + turned}]" if turned < head else "t = q")
        interleaved, full_tables = (
            self.pick(True, False),
            self.pick(True, False) or bool(self.twist),
        )
        a, b = ("0::2", "1::2") if interleaved else (f":{half}", f"{half}:")
        self.add(
            self.pick(
                f"a, b = t[..., {a}], t[..., {b}]", *["a, b = t.chunk(2, -1)"] * (not interleaved)
            )
        )
        join = "torch.stack([{}, {}], -1).flatten(-2)" if interleaved else "torch.cat([{}, {}], -1)"
        rows = self.pick((), (heads,), (1, 1, heads))
        cos, sin = (self.weight(*rows, half * (1 + full_tables), dtype=dtype) for _ in "cs")
        if full_tables:
            partner = self.spelled(
                join.format("-b", "a"),
                join.format("b", "-a"),
                axis=[
                    "torch.cat([-t[:, 1:], t[:, :1]], 1)"
                    if self.shape[1] > 1
                    else join.format("-b", "a")
                ],
                constant=[f"torch.cat([-t[..., {half + 1}:], t[..., :{half + 1}]], -1)"],
                order=[join.format("-a", "b")],
            )
            self.add(f"c = {self.either_order('t', '*', cos)}")
            self.add(f"p = {partner}")
            self.meddle("c", "p", "q")
            self.add(f"y = {self.either_order('c', '+', self.either_order('p', '*', sin))}")
        else:
            first = f"{self.either_order('a', '*', cos)} - {self.either_order('b', '*', sin)}"
            self.add(
                f"y = {join.format(first, self.either_order(f'b * {cos}', '+', f'a * {sin}'))}"
            )
        parts = [f"q[..., :{start}]"] * bool(start) + ["y.to(dtype)"]
        parts += [f"q[..., {start + turned}:]"] * (start + turned < head)
        self.add(f"x = torch.cat([{', '.join(parts)}], -1).flatten(2)")

    def gated_mlp(self):
        inner = self.pick(12, 32)
        if self.pick(True, False):
            out_in = self.pick(True, False)
            self.add(f"g, u = {', '.join(self.product('x', inner, out_in=out_in) for _ in 'gu')}")
        else:
            self.add(f"y = {self.product('x', 2 * inner)}")
            parts = self.pick("y.chunk(2, -1)", "y[..., ::2], y[..., 1::2]")
            self.add(f"{self.pick('g, u', 'u, g')} = {parts}")
        self.add(f"a = {self.activation('g')}")
        self.meddle("a", "u", "g")
        product = self.spelled(
            self.either_order("a", "*", "u"),
            axis=["a * u.flip(1)", "a * u.mean(-1, keepdim=True)"],
            order=["a / (u * u + 1)", "a * (1 - u)"],
        )
        self.add(f"x = F.linear({product}, {self.weight(self.width, inner, scale=inner**-0.5)})")

    def pointwise_conv(self):
        rank, width = self.pick(1, 2), self.width
        pixel, groups = (1,) * rank, 2 if self.twist == "axis" else 1
        w = self.weight(width, width // groups, *pixel, scale=width**-0.5)
        bias = self.pick("None", self.weight(width))
        self.add(
            f"h = x.transpose(1, 2){'[..., None]' * (rank - 1)}{self.pick('', '.contiguous()')}"
        )
        padding = self.spelled(0, constant=[1])
        self.add(f"y = F.conv{rank}d(h, {w}, {bias}, padding={padding}, groups={groups})")
        self.meddle("y", "h")
        if self.pick(True, False, False):
            mean, variance, scale, shift = (self.weight(width) for _ in range(4))
            self.weights[variance].abs_()
            self.add(f"y = F.batch_norm(y, {mean}, {variance}, {scale}, {shift}, eps=0.1)")
        self.epilogue(width, *pixel)
        self.add(
            f"y = y[:, :, {'1:, ' * (rank - 1)}1:][:, :, {':-1, ' * (rank - 1)}:-1]"
            if padding
            else "pass"
        )
        self.add("x = y.flatten(2).transpose(1, 2)")


def check(host, seed):
    """Each site is grafted and right, or is left with a remark. Returns the counts of both."""
    graph = Graph(seed, for_onnx="onnx" in host)
    model, x = graph.model_and_input()
    torch.compiler.reset()
    exporter = {"opset": graph.pick(14, 17, 18, 20), "do_constant_folding": graph.pick(True, False)}
    if "F.layer_norm" in graph.source:  # Before it had a node, 16 bits went through fp64.
        exporter["opset"] = max(exporter["opset"], 17)
    dynamic = graph.pick(False, False, True)
    try:
        report = judged(host, model, x, expect=None, dynamic=dynamic, exporter=exporter)
        sites = Counter(site.pattern for site in report.sites if site.reason)
        assert graph.planted and not graph.planted - sites, (
            f"no word on {graph.planted - sites}\n{report}"
        )
        # A dynamic head width is left, and torch takes one for dynamic if it equals another size.
        assert dynamic or not graph.plain - report.fused, f"a plain site was left\n{report}"
    except Exception as error:
        error.add_note(f"seed {seed}, {graph.dtype}{list(x.shape)}, {dynamic=}, {exporter}")
        error.add_note(graph.source)
        raise
    return Counter(
        graphs=1,
        grafted=report.fused.total(),
        left=sum(not site.fused for site in report.sites),
    )


if __name__ == "__main__":
    import traceback

    first, last, *hosts = sys.argv[1:]
    totals = {host: Counter() for host in hosts}
    for seed in range(int(first), int(last)):
        for host in hosts:
            try:
                with torch.no_grad():
                    totals[host] += check(host, seed)
            except Exception:
                totals[host]["failed"] += 1
                print(host, traceback.format_exc(-2), flush=True)
    print(totals)
