"""Single quantised layers and attentions as ONNX files, and what they should give."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_graphs import model_of, normal, saved, with_and_without_library

import opgraft

TYPES = {np.float32: "float", np.float16: "float16"}


def packed(codes, bits):
    """Along the last axis, which is padded to a byte."""
    each = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)])
    return (
        (codes.reshape(*codes.shape[:-1], -1, each) << np.arange(0, 8, bits)).sum(-1).astype("u1")
    )


def nbits_parts(n, k, bits=4, block=32, zero=None, dtype=np.float32, seed=0):
    """Its tensors by name, and the matrix [n, k] that they stand for."""
    random, blocks = np.random.default_rng([seed, n, k]), -(-k // block)
    codes = random.integers(1 << bits, size=(n, blocks, block))
    scales = (
        random.choice([-1, 1], (n, blocks))
        * random.uniform(1, 2, (n, blocks))
        / k**0.5
        / (1 << bits)
    ).astype(dtype)
    zeros = (
        np.full((n, blocks), 1 << bits - 1)
        if zero is None
        else random.integers(1 << bits, size=(n, blocks))
    )
    parts = {"w": packed(codes, bits), "s": scales}
    if zero == "float":
        zeros = parts["z"] = (zeros + 0.25).astype(dtype)
    elif zero:
        parts["z"] = packed(zeros, bits).reshape((-1,) if zero == "flat" else (n, -1))
    weight = (codes - zeros[..., None].astype(float)) * scales[..., None]
    return parts, weight.reshape(n, -1)[:, :k]


def nbits_node(x, names, n, k, bits=4, block=32, level=0):
    sizes = f"K={k}, N={n}, bits={bits}, block_size={block}, accuracy_level={level}"
    return f"com.microsoft.MatMulNBits<{sizes}>({x}, {', '.join(names)})"


def one_layer(body, parts, n, k, tokens="T", dtype=np.float32, opset=21):
    kind = TYPES[dtype]
    return model_of(
        f"g ({kind}[{tokens}, {k}] x) => ({kind}[{tokens}, {n}] y) {{ {body} }}",
        opset=opset,
        **parts,
    )


def nbits(n=40, k=96, bits=4, block=32, zero=None, level=0, dtype=np.float32, tokens="T"):
    parts, weight = nbits_parts(n, k, bits, block, zero, dtype)
    return one_layer(
        f"y = {nbits_node('x', parts, n, k, bits, block, level)}", parts, n, k, tokens, dtype
    ), weight


def qdq(n=40, k=96, codes="int4", block=32, zero=False, out_in=False, tokens="T"):
    """A `block` of 0 is a scale for each output, and None one for all."""
    random, dtype = np.random.default_rng(k), np.dtype(getattr(ml_dtypes, codes, codes))
    info, shape = (
        ml_dtypes.iinfo(dtype),
        () if block is None else (-(-k // block), n) if block else (n,),
    )
    w, z = (random.integers(info.min, info.max + 1, size) for size in ((k, n), shape))
    s = (random.uniform(1, 2, shape) / k**0.5 / info.max).astype("f")
    spread = (lambda a: np.repeat(a, block, 0)[:k]) if block else np.asarray
    parts = {"w": w.astype(dtype), "s": np.asarray(s)} | (
        {"z": np.asarray(z).astype(dtype)} if zero else {}
    )
    parts = {name: np.array(a.T, order="C") if out_in else a for name, a in parts.items()}
    how = f"axis={int(bool(block) == out_in)}" + f", block_size={block}" * bool(block)
    body = f"d = DequantizeLinear<{how}>({', '.join(parts)}) y = " + (
        "Gemm<transB=1>(x, d)" if out_in else "MatMul(x, d)"
    )
    return one_layer(body, parts, n, k, tokens), ((w - spread(z) * zero) * spread(s)).T


_ROUNDED = "q, t, c = DynamicQuantizeLinear(x)"
_SUMMED = f"{_ROUNDED} i = MatMulInteger(q, w, c, z) f = Cast<to=1>(i)"
DYNAMIC = {
    "plain": f"{_SUMMED} m = Mul(t, s) y = Mul(f, m)",
    "in turn": f"{_SUMMED} m = Mul(s, f) y = Mul(m, t)",
    "to float": f"{_ROUNDED} y = com.microsoft.MatMulIntegerToFloat(q, w, t, s, c, z)",
    "one node": "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z)",
}


def dynamic(n=40, k=96, codes="int8", by_channel=False, spelling="plain", tokens="T"):
    random, info, shape = np.random.default_rng(k), np.iinfo(codes), (n,) * by_channel
    w, z = (random.integers(info.min, info.max + 1, size).astype(codes) for size in ((k, n), shape))
    s = (random.uniform(1, 2, shape) / k**0.5 / 128).astype("f")
    parts = {"w": w, "s": np.asarray(s), "z": np.asarray(z)}
    return one_layer(DYNAMIC[spelling], parts, n, k, tokens), ((w.astype(float) - z) * s).T


def as_uint8(x):
    """What DynamicQuantizeLinear's codes stand for."""
    scale = (x.max(initial=0) - x.min(initial=0)) / np.float32(255) or np.float32(1)
    zero = np.rint(-x.min(initial=0) / scale)
    return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero).astype(float) * scale


def one_node(op, inputs, outputs=3, opset=24, constants=(), **attributes):
    """With a name for every size, as far as a kernel takes that. `inputs` has None for a gap."""
    given = {name: np.asarray(array) for name, array in inputs.items() if array is not None}

    def declared(name, array):
        fixed = {"mask": (), "q": (-1,), "k": (-1,), "v": (-1,)}.get(name, (1,) * (array.ndim == 4))
        fixed = (1, 3) if name in "qkv" and array.ndim == 4 else fixed
        shape = [
            n if a in fixed or a - array.ndim in fixed else f"{name}{a}"
            for a, n in enumerate(array.shape)
        ]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), shape
        )

    domain, results = (
        "com.microsoft" * op.startswith("Group"),
        ["y", "new_keys", "new_values"][:outputs],
    )
    node = helper.make_node(
        op, [name * (name in given) for name in inputs], results, domain=domain, **attributes
    )
    kind = helper.np_dtype_to_tensor_dtype(given["q"].dtype)
    graph = helper.make_graph(
        [node],
        "g",
        [declared(name, array) for name, array in given.items() if name not in constants],
        [
            helper.make_tensor_value_info(n, kind, [None] * (given["q"].ndim if n == "y" else 4))
            for n in results
        ],
        [numpy_helper.from_array(given[name], name) for name in constants if name in given],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def gqa_inputs(
    tokens,
    past,
    ends,
    total,
    heads=4,
    groups=2,
    width=32,
    pairs=0,
    packed=False,
    ids=False,
    bias=False,
    sinks=False,
    dtype=np.float32,
):
    """`ends` has each row's length, its new tokens included."""
    batch, angles = len(ends), normal(256, pairs, seed=9)

    def numbers(*shape, seed=0):
        return normal(*shape, seed=seed, dtype=dtype)

    return {
        "q": numbers(batch, tokens, (heads + 2 * groups * packed) * width),
        "k": None if packed else numbers(batch, tokens, groups * width, seed=1),
        "v": None if packed else numbers(batch, tokens, groups * width, seed=2),
        "keys": numbers(batch, groups, past, width, seed=3),
        "values": numbers(batch, groups, past, width, seed=4),
        "lasts": np.array(ends, "i") - 1,
        "total": np.array(total, "i"),
        "cos": np.cos(angles).astype(dtype) if pairs else None,
        "sin": np.sin(angles).astype(dtype) if pairs else None,
        "ids": np.arange(batch * tokens).reshape(batch, tokens) % 7 + 3 if ids else None,
        "mask": numbers(1, heads, tokens, total, seed=5) if bias else None,
        "sinks": numbers(heads, seed=6) if sinks else None,
    }


def gqa(inputs, heads=4, groups=2, **attributes):
    attributes |= {"do_rotary": int(inputs["cos"] is not None)}
    how = {"num_heads": heads, "kv_num_heads": groups, **attributes}
    return one_node("GroupQueryAttention", inputs, constants=("cos", "sin", "sinks"), **how)


def fed(model, inputs):
    return {value.name: inputs[value.name] for value in model.graph.input}


def grafted(folder, model, fused, **options):
    """The rewritten file."""
    source, path = saved(model, folder / "model.onnx"), folder / "fast.onnx"
    report = opgraft.rewrite(source, path, **{"policy": "always", **options})
    assert report.fused == fused, str(report)
    onnx.checker.check_model(path)
    return path


def layer_results(folder, model, *xs, target="host"):
    """For each x: our kernel's result, and the function body's."""
    path = grafted(folder, model, {"linear": 1})
    if target != "host":
        session = opgraft.inference_session(path, target=target)
        return [(session.run(None, {"x": x})[0],) for x in xs]
    return [
        [r[0] for r in both] for both in with_and_without_library(path, *({"x": x} for x in xs))
    ]


def error_of(ours, exact):
    return np.linalg.norm(ours.astype(float) - exact) / (np.linalg.norm(exact.astype(float)) or 1)
