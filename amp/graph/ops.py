"""What kinds of work ops do. Which precision they get is for the lists to say."""

from __future__ import annotations


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


SHAPE_READERS = _ops("Shape Size")
"""They read no values, so any precision serves."""

VIEWS = _ops("Identity Reshape Flatten Squeeze Unsqueeze com.microsoft.ExpandDims")
"""They touch no memory."""

REORDERINGS = VIEWS | _ops("Transpose DepthToSpace SpaceToDepth ReverseSequence")
"""The output holds exactly the first input's values."""

LOOKUPS = _ops("Gather GatherElements GatherND")

CARRIERS = _ops("If Loop Scan")

MOVES = (
    REORDERINGS
    | LOOKUPS
    | CARRIERS
    | _ops(
        """Concat Split Slice Expand Tile Pad Where Trilu Compress CenterCropPad TensorScatter
        SequenceAt SequenceConstruct SequenceErase SequenceInsert SplitToSequence ConcatFromSequence
        Optional OptionalGetElement"""
    )
)
"""They copy values and compute none, so they round nothing."""

SCALABLE = _ops("MatMul Gemm Conv ConvTranspose")
"""Linear in each of two operands, with an optional bias third."""

DOT_PRODUCTS = SCALABLE | _ops(
    """Einsum LSTM GRU RNN Attention com.microsoft.FusedMatMul com.microsoft.FusedGemm
    com.microsoft.FusedConv com.microsoft.MatMulNBits com.microsoft.Attention
    com.microsoft.MultiHeadAttention com.microsoft.GroupQueryAttention"""
)

ATTENTIONS = _ops(
    "Attention com.microsoft.Attention com.microsoft.MultiHeadAttention com.microsoft.GroupQueryAttention"
)

RECURRENT = _ops("LSTM GRU RNN")

LAYER_NORMS = _ops("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
"""A layer or RMS norm as one op, with its epsilon in an attribute."""

SKIP_NORMS = {
    "com.microsoft.SkipLayerNormalization": (0, 1, 4),
    "com.microsoft.SkipSimplifiedLayerNormalization": (0, 1, 3),
}
"""Norms of a sum, with the positions of its terms. The sum itself is their fourth output."""

NORMS = frozenset(SKIP_NORMS) | _ops(
    """LayerNormalization RMSNormalization SimplifiedLayerNormalization GroupNormalization
    InstanceNormalization LpNormalization MeanVarianceNormalization"""
)

BOUNDED = NORMS | _ops("Softmax Hardmax Sigmoid HardSigmoid Tanh Erf Sin Cos Atan Sign Softsign")
"""The size of the output does not follow the size of the input."""

ROUNDINGS = _ops("Floor Ceil Round")

RANDOM = _ops("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial Dropout")

# The input positions at which a tiny value has a large effect.
POLES = {"Div": (1,), "Reciprocal": (0,), "Log": (0,), "Sqrt": (0,), "BatchNormalization": (4,)}

KEEP_WHOLE = (
    MOVES
    | ROUNDINGS
    | _ops("Add Sub Mul Neg Abs Min Max Clip Cast CumSum ReduceSum ReduceMax ReduceMin ReduceProd Range Mod")
)
"""Given whole numbers, they give whole numbers."""

ELEMENTWISE = _ops(
    """Add Sub Mul Div Pow Mod Min Max Sum Mean Where And Or Xor Not Equal Less LessOrEqual Greater GreaterOrEqual
    Identity Cast Neg Abs Sign Sqrt Reciprocal Exp Log Sin Cos Tanh Erf Sigmoid Relu LeakyRelu Elu Gelu Swish
    HardSigmoid HardSwish Softplus Floor Ceil Round IsNaN IsInf"""
)
"""Each element of the result comes from the same place in each input, after broadcasting."""

SUMS = _ops("ReduceSum ReduceL1 ReduceL2 ReduceSumSquare")
REDUCTIONS = SUMS | _ops("ReduceMean ReduceMax ReduceMin ReduceProd ReduceLogSum ReduceLogSumExp")
CONTRIB_ELEMENTWISE = frozenset(
    f"com.microsoft.{op}" for op in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "RotaryEmbedding")
)

INTEGER_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "com.microsoft.MatMulIntegerToFloat"), 1),
    **dict.fromkeys(("com.microsoft.DynamicQuantizeMatMul", "com.microsoft.QAttention"), 1),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "com.microsoft.QGemm", "com.microsoft.QLinearConv"), 3),
}
"""Products of quantised tensors, each with the position of its second operand."""
