"""How far onnx-shape-inference is trusted about each op. Of any other, not even the rank is."""

from __future__ import annotations


def _ops(standard: str, contrib: str = "") -> frozenset[str]:
    return frozenset([*standard.split(), *(f"com.microsoft.{name}" for name in contrib.split())])


BROADCASTING = _ops(
    "Add Sub Mul Div Pow Mod Max Min Sum Mean Where And Or Xor Equal Less Greater LessOrEqual "
    "GreaterOrEqual BitShift BitwiseAnd BitwiseOr BitwiseXor PRelu StringConcat"
)
SAME_SHAPE = _ops(
    "Abs Acos Acosh Asin Asinh Atan Atanh BatchNormalization Bernoulli BitwiseNot Cast CastLike "
    "Ceil Celu Clip Cos Cosh CumProd CumSum DequantizeLinear Dropout Elu Erf "
    "Exp EyeLike Floor Gelu GroupNormalization HardSigmoid HardSwish Hardmax Identity "
    "InstanceNormalization IsInf IsNaN LRN LayerNormalization LeakyRelu Log LogSoftmax "
    "LpNormalization MeanVarianceNormalization Mish Neg Not QuantizeLinear RMSNormalization "
    "RandomNormalLike RandomUniformLike Reciprocal Relu ReverseSequence RotaryEmbedding Round "
    "ScatterElements ScatterND Selu Shrink Sigmoid Sign SimplifiedLayerNormalization Sin Sinh "
    "Softmax Softplus Softsign Sqrt SwiGLU Swish Tan Tanh TensorScatter ThresholdedRelu Trilu",
    "BiasGelu DequantizeLinear FastGelu Gelu GroupNorm MoE QLinearLeakyRelu QLinearSigmoid "
    "QLinearSoftmax QMoE QuantizeLinear QuickGelu RotaryEmbedding SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization",
)
"""The first result has the shape of the first input."""
SAME_ROWS = _ops("", "MatMulBnb4 MatMulNBits")
"""The same, but for its last axis, which has the attribute `N`."""
EXACT = _ops(
    "ArgMax ArgMin AveragePool Conv ConvInteger DepthToSpace Einsum Flatten GRU Gather "
    "GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool LSTM LpPool MatMul "
    "MatMulInteger MaxPool NonZero Pad QLinearConv RNN RandomNormal RandomUniform ReduceL1 "
    "ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare Resize Shape Size SpaceToDepth Split Squeeze Tile TopK Transpose Unsqueeze",
    "FusedConv FusedGemm FusedMatMul",
)
"""Every result, apart from the axes that `proofs` knows to be guesses."""
LEADING_AXES = {
    **dict.fromkeys(
        _ops(
            "Attention Col2Im ConvTranspose DeformConv GridSample MaxUnpool",
            "Attention EmbedLayerNormalization MultiHeadAttention QAttention",
        ),
        2,
    ),
    **dict.fromkeys(
        _ops(
            "AffineGrid BlackmanWindow CenterCropPad DFT HammingWindow HannWindow "
            "MaxRoiPool Multinomial NonMaxSuppression OneHot QLinearMatMul RoiAlign STFT",
            "DynamicQuantizeMatMul MatMulIntegerToFloat QGemm QLinearAdd QLinearAveragePool "
            "QLinearConcat QLinearConv QLinearGlobalAveragePool QLinearMul",
        ),
        0,
    ),
}
"""The rank of the first result, and the sizes of so many axes, short of its last."""
SAME_RULE = {
    "com.microsoft.FusedGemm": "Gemm",
    "com.microsoft.FusedConv": "Conv",
    "com.microsoft.DynamicQuantizeMatMul": "MatMul",
    "com.microsoft.MatMulIntegerToFloat": "MatMul",
    "com.microsoft.GatherBlockQuantized": "Gather",
}
"""The library has none of its own for these."""
TYPED_BY = {"com.microsoft.GatherBlockQuantized": 2, "com.microsoft.MatMulIntegerToFloat": 2}
"""The input whose type the result has."""
