"""What the graph tells of how each output is read."""

from __future__ import annotations

from dataclasses import dataclass

from amp.choices import OutputKind
from amp.graph.nodes import Node, Scope
from amp.graph.ops import DOT_PRODUCTS, MOVES, NORMS, REORDERINGS, ROUNDINGS
from amp.graph.patterns.norms import find_norms
from amp.graph.patterns.steps import made_by, scalar
from amp.graph.roles import roles_of
from amp.graph.shapes.dims import Dim, as_symbol, divided, follows_from_inputs, origins, windows
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import Step, View
from amp.model.formats import FLOAT_TYPES, WIDE_INTEGERS
from amp.verification.masks import mask_levels
from amp.verification.pieces import Packing, find_packing

_SQUASHES = frozenset({"Sigmoid", "Softmax"})
_KEEP_PROBABILITIES = MOVES | {"Cast", "ReduceMax", "ReduceMin", "ReduceMean", "MaxPool", "TopK", "ai.onnx.ml.ZipMap"}
_STEPS = ROUNDINGS | {"Hardmax", "Sign"}
_VOCABULARY = 1000  # a matmul this wide, at the end of a model, scores classes or tokens


@dataclass(frozen=True)
class Reading:
    """How one output is read. The default is a plain tensor of which nothing is known."""

    kind: OutputKind = OutputKind.TENSOR
    """One that is inferred only adds checks and figures."""
    told: OutputKind | None = None
    """The kind that the user gave, which alone may excuse an error."""
    packing: Packing = Packing(("",))  # noqa: RUF009
    probabilities: tuple[bool, ...] = (False,)
    """For each piece, whether it holds probabilities."""
    from_integers: tuple[bool, ...] = (False,)
    """For each piece, whether it was an integer tensor."""
    quantised: tuple[bool, ...] = (False,)
    """For each piece, whether it is a computed value rounded to whole numbers, as pixels are."""
    summed: tuple[bool, ...] = (False,)
    """For each piece, whether it comes from a matmul of float inputs, and so is whole only by chance."""
    mask_levels: tuple[float, ...] = ()
    """The magnitudes of the graph's masks that can reach the output."""
    is_state: bool = False
    is_stream: bool = False
    """Whether it is one frame of many, which are heard or read together."""
    is_behind_norm: bool = False
    may_be_scores: bool = True
    """Whether its users may pick or rank its values. A norm's result holds features, whatever they are called."""
    lengths: tuple[int, ...] = ()
    """The axes of time or space, which have no channels."""
    open_axes: tuple[int, ...] = ()
    """Those whose size the graph leaves open, so that only several samples can show it to be fixed."""


def read_output(view: View, name: str, told: OutputKind | None, fed_back_to: str | None, is_stream: bool) -> Reading:
    packing, is_state = find_packing(view, name), fed_back_to is not None
    if fed_back_to in packing.sources:  # a cache: the steps that follow show whether its new piece is good enough
        packing = Packing((name,))
    makers = [_makers(view, source) for source in packing.sources]
    shape = symbolic(view).likely(name) or ()
    open_sizes = {axis: size for axis, size in enumerate(shape) if not isinstance(size, int)}
    lengths = [axis for axis, size in open_sizes.items() if size is not None and _is_derived(size)]
    inferred = OutputKind.TENSOR if is_state else _inferred(view, name)
    are_features = (inferred if told in (None, OutputKind.TENSOR) else told) is OutputKind.EMBEDDINGS
    return Reading(
        kind=told or inferred,
        may_be_scores=not (is_state or are_features or told in (OutputKind.AUDIO, OutputKind.IMAGE)),
        told=told,
        packing=packing,
        probabilities=tuple(holds_probabilities(view, source) for source in packing.sources),
        from_integers=tuple(bool(nodes) and all(_casts_integers(view, node) for node in nodes) for nodes in makers),
        quantised=tuple(any(_quantises(view, node) for node in nodes) for nodes in makers),
        summed=tuple(source in view.once(_summed) for source in packing.sources),
        mask_levels=mask_levels(view, name),
        is_state=is_state,
        is_stream=is_stream,
        is_behind_norm=name in view.once(_behind_norms),
        lengths=(*lengths, *[len(shape) - 1] * _ends_in_space(view, name, len(shape))),
        open_axes=tuple(open_sizes),
    )


def _is_derived(size: Dim) -> bool:
    """Whether it is known to follow the inputs' axes, exactly or as a convolution's result does."""
    return follows_from_inputs(size) or (bool(origins(size)) and as_symbol(size).recipe in (divided, windows))


def holds_probabilities(view: View, name: str) -> bool:
    return name in view.once(_probabilities)


def _ends_in_space(view: View, name: str, rank: int) -> bool:
    """Whether the last axis is still that along which a convolution slides."""
    behind = view.upstream([name], lambda step: step.node.op not in (*DOT_PRODUCTS, "Transpose"))
    last = [node for value in behind if (node := made_by(view, value, *DOT_PRODUCTS, "Transpose"))]
    if not last or any(node.op not in ("Conv", "ConvTranspose") for node in last):
        return False
    return rank > 2 or all(view.shapes.get(node.outputs[0], ())[1:2] == (1,) for node in last)


def _inferred(view: View, name: str) -> OutputKind:
    if holds_probabilities(view, name):
        return OutputKind.PROBABILITIES
    same = view.upstream([name], lambda step: _keeps_values(view, step))
    if any(value in view.once(_normed) for value in same):
        return OutputKind.EMBEDDINGS
    if any(_holds_logits(view, value) for value in same):
        return OutputKind.LOGITS
    if any(_holds_sound(view, value) for value in same):
        return OutputKind.AUDIO
    return OutputKind.IMAGE if _is_picture(view, name) else OutputKind.TENSOR


def _keeps_values(view: View, step: Step) -> bool:
    moves = step.node.op in REORDERINGS or step.node.op in ("Cast", "If")
    return moves and view.elem(step.source) in FLOAT_TYPES


def _makers(view: View, name: str) -> list[Node]:
    """The nodes that compute a value, behind those that only move or clip it."""

    def passes_on(node: Node) -> bool:
        if node.op == "Cast":
            return view.elem(node.inputs[0]) in FLOAT_TYPES
        return node.op in MOVES or node.op in ("Clip", "Constant")

    behind = view.upstream([name], lambda step: passes_on(step.node) and view.elem(step.source) in FLOAT_TYPES)
    return [view.producer[value] for value in behind if value in view.producer and not passes_on(view.producer[value])]


def _casts_integers(view: View, node: Node) -> bool:
    return node.op == "Cast" and view.elem(node.inputs[0]) in WIDE_INTEGERS and not _quantises(view, node)


def _quantises(view: View, node: Node) -> bool:
    if node.op == "Cast":
        earlier = made_by(view, node.inputs[0], "Cast")
        return earlier is not None and view.elem(earlier.inputs[0]) in FLOAT_TYPES
    return node.op in ("Round", "Floor", "Ceil", "DequantizeLinear")


def _summed(view: View) -> set[str]:
    def is_smooth(step: Step) -> bool:
        return view.elem(step.source) in FLOAT_TYPES and step.node.op not in _STEPS

    smooth = view.downstream([value.name for value in view.root.graph.input], is_smooth)
    matmuls = [name for node in view.nodes if node.op in DOT_PRODUCTS for name in node.outputs if name in smooth]
    return view.downstream(matmuls, is_smooth)


def _probabilities(view: View) -> set[str]:
    """The values that lie between 0 and 1 because a Sigmoid or a Softmax made them."""
    found: set[str] = set()

    def visit(scope: Scope) -> None:
        for node in scope.nodes:
            for body in node.bodies:
                visit(body)
            for lane in node.lanes:
                if lane.reads and found.issuperset(lane.reads):
                    found.update(lane.writes)
            if not node.bodies and _gives_probabilities(view, node, found):
                found.update(name for name in node.outputs if view.elem(name) in (*FLOAT_TYPES, 0))

    visit(view.root)
    return found


def _gives_probabilities(view: View, node: Node, probabilities: set[str]) -> bool:
    if node.op in _SQUASHES:
        return True
    if node.op == "Exp":
        return made_by(view, node.inputs[0], "LogSoftmax") is not None
    if node.op == "Div":  # a Softmax that is decomposed
        total = made_by(view, node.inputs[1], "ReduceSum")
        return total is not None and total.inputs[0] == node.inputs[0] and bool(made_by(view, node.inputs[0], "Exp"))
    if probabilities.isdisjoint(node.inputs):
        return False
    if node.op == "Sub":
        return scalar(view, node.inputs[0]) == 1
    floats = [name for name in node.inputs if view.elem(name) in FLOAT_TYPES and scalar(view, name) != 0]
    return (node.op in _KEEP_PROBABILITIES or node.op in ("Mul", "Max", "Min", "Mean")) and probabilities.issuperset(
        floats
    )


def _normed(view: View) -> set[str]:
    normed = {norm.result for norm in find_norms(view)}
    for node in view.nodes:
        if node.op in NORMS or (node.op == "Div" and _is_length(view, node.inputs[1])):
            normed.add(node.outputs[0])
    return normed


def _behind_norms(view: View) -> set[str]:
    return view.downstream(view.once(_normed), lambda step: view.elem(step.source) in FLOAT_TYPES)


def _is_length(view: View, name: str) -> bool:
    while node := made_by(view, name, "Expand", "Clip", "Max"):
        name = node.inputs[0]
    return made_by(view, name, "ReduceL2") is not None


def _holds_logits(view: View, name: str) -> bool:
    if made_by(view, name, "LogSoftmax") or any(node.op == "Softmax" for node in view.readers.get(name, [])):
        return True
    width = (view.shapes.get(name) or (None,))[-1] or 0
    matmul = _matmul_behind(view, name)
    is_vocabulary = width >= _VOCABULARY or width in roles_of(view).ids.values()
    return is_vocabulary and matmul is not None and matmul.op in ("MatMul", "Gemm")


def _holds_sound(view: View, name: str) -> bool:
    """A vocoder ends in a Tanh of a one-dimensional convolution with one channel."""
    squash = made_by(view, name, "Tanh")
    matmul = _matmul_behind(view, squash.inputs[0]) if squash else None
    if matmul is None or matmul.op not in ("Conv", "ConvTranspose"):
        return False
    kernel = view.shapes.get(matmul.inputs[1], ())
    return len(kernel) == 3 and kernel[0 if matmul.op == "Conv" else 1] == 1


def _matmul_behind(view: View, name: str) -> Node | None:
    """The matmul that makes the value, perhaps with a bias."""
    bias = made_by(view, name, "Add")
    matmuls = (made_by(view, term, *DOT_PRODUCTS) for term in (bias.inputs if bias else [name]))
    return next(filter(None, matmuls), None)


def _is_picture(view: View, name: str) -> bool:
    shape = view.shapes.get(name, ())
    has_colours = len(shape) == 4 and 3 in (shape[1], shape[3])
    return has_colours and any(node.op in ("Conv", "ConvTranspose") for node in view.nodes)
