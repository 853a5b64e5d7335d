"""Random small transformers, converted on unpadded samples of one size, are right on other sizes, masks and caches."""

import numpy as np
import onnxruntime
import pytest
from graphs import converted, model, ops, relative_error

WIDTH, HEADS, SIZE, WORDS, POSITIONS = 64, 4, 16, 50, 40
LOWEST = float(np.finfo(np.float32).min)
CASES = [  # a case's place is its seed
    ("encoder", {"target": "cuda"}),
    ("encoder", {"target": "cuda", "padding": "right"}),
    ("encoder", {}),
    ("decoder", {"target": "cuda"}),
    ("decoder", {"target": "cuda", "padding": "none"}),
    ("decoder", {"opset": 23}),
    ("decoder with memory", {"target": "cuda"}),
    ("decoder with memory", {}),
]
# The batch, the new tokens, the cache's length, the padding, and the encoder's batch and length.
UNPADDED = [(1, 1, 0), (3, 9, 0), (3, 1, 11), (1, 4, 6), (3, 1, 5, "none", 1, 6)]
RIGHT = [*UNPADDED, (2, 7, 0, "right", 2, 4)]
ANY = [*RIGHT, (2, 8, 0, "left", 2, 11), (2, 6, 0, "holes"), (2, 1, 7, "left", 1, 5), (3, 4, 6, "holes", 3, 7)]


class Transformer:
    """Written in ONNX text, with each part in one of the ways that exporters have for it."""

    def __init__(self, kind, random):
        self.random, self.lines, self.weights, self.inputs, self.outputs = random, [], {}, {}, {}
        self.has_cache, self.has_memory = kind != "encoder", kind == "decoder with memory"
        self.spelling = self.pick("split", "einsum", "folded")
        self.scaling = self.pick("scores", "queries", "from a shape")
        self.masking = self.pick("added", "arithmetic", "filled")
        self.positions = self.pick("learned", "rotary", "slopes")
        self.groups, self.window = (self.pick(4, 2, 1), self.pick(0, 0, 4)) if self.has_cache else (HEADS, 0)
        self.names = self.pick("true", "all different", "all the same")
        self.proto = self.build()

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def op(self, op, *operands):
        """An operand that is no name is stored."""
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"c{len(self.weights)}")
            if not isinstance(operand, str):
                self.weights[names[-1]] = operand
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(names)})")
        return f"t{len(self.lines) - 1}"

    def size(self, name, axis):
        return self.op("Slice", self.op("Shape", name), [axis], [axis + 1])

    def reshape(self, name, *sizes):
        return self.op("Reshape", name, self.op("Concat<axis = 0>", *(s if isinstance(s, str) else [s] for s in sizes)))

    def linear(self, name, width=WIDTH):
        product = self.op("MatMul", name, self.random.standard_normal((WIDTH, width)) / WIDTH**0.5)
        return self.op("Add", product, self.random.standard_normal(width) / 4)

    def norm(self, name):
        return self.op("LayerNormalization", name, 1 + self.random.standard_normal(WIDTH) / 8, np.zeros(WIDTH))

    def heads(self, name, count=HEADS):
        apart = self.op("Reshape", self.linear(name, count * SIZE), [0, 0, count, SIZE])
        return self.op("Transpose<perm = [0, 2, 1, 3]>", apart)

    def turned(self, name, cos, sin):
        first, second = (self.op("Slice", name, [start], [start + SIZE // 2], [3]) for start in (0, SIZE // 2))
        swapped = self.op("Concat<axis = -1>", self.op("Neg", second), first)
        return self.op("Add", self.op("Mul", name, cos), self.op("Mul", swapped, sin))

    def cached(self, name, label):
        self.inputs[f"past.{label}"] = ("float", "batch", self.groups, "past", SIZE)
        self.outputs[f"present.{label}"] = whole = f'"present.{label}"'
        self.lines.append(f'{whole} = Concat<axis = 2>("past.{label}", {name})')
        if self.groups == HEADS:
            return whole
        repeated = self.op("Expand", self.op("Unsqueeze", whole, [2]), [1, 1, HEADS // self.groups, 1, 1])
        return self.op("Reshape", repeated, [0, HEADS, -1, SIZE])

    def masker(self, kept, bias=None):
        """What every layer does to its scores."""
        if self.masking == "arithmetic":
            added = self.op("Mul", self.op("Sub", 1.0, self.op("Cast<to = 1>", kept)), LOWEST)
        elif self.masking == "added":
            added = self.op("Where", kept, 0.0, LOWEST)

        def masked(scores):
            scores = self.op("Add", scores, bias) if bias else scores
            return self.op("Where", kept, scores, LOWEST) if self.masking == "filled" else self.op("Add", scores, added)

        return masked

    def attend(self, queries, keys, values, masked, spelling):
        batch, tokens = self.size(queries, 0), self.size(queries, 2)
        if self.scaling == "queries":
            queries = self.op("Mul", queries, SIZE**-0.5)
        elif self.scaling == "from a shape":
            root = self.op("Sqrt", self.op("Sqrt", self.op("Cast<to = 1>", self.size(queries, 3))))
            queries, keys = self.op("Div", queries, root), self.op("Div", keys, root)
        if spelling == "folded":
            both = self.op("Mul", batch, [HEADS])
            queries, keys, values = (self.reshape(name, both, -1, SIZE) for name in (queries, keys, values))
            scores = self.op("MatMul", queries, self.op("Transpose<perm = [0, 2, 1]>", keys))
            scores = self.reshape(scores, batch, HEADS, tokens, self.size(keys, 1))
        elif spelling == "einsum":
            scores = self.op('Einsum<equation = "bhid,bhjd->bhij">', queries, keys)
        else:
            scores = self.op("MatMul", queries, self.op("Transpose<perm = [0, 1, 3, 2]>", keys))
        scores = masked(self.op("Div", scores, SIZE**0.5) if self.scaling == "scores" else scores)
        if spelling == "folded":
            weights = self.op("Softmax", self.reshape(scores, both, tokens, self.size(keys, 1)))
            mixed = self.reshape(self.op("MatMul", weights, values), batch, HEADS, tokens, SIZE)
        else:
            weighing = 'Einsum<equation = "bhij,bhjd->bhid">' if spelling == "einsum" else "MatMul"
            mixed = self.op(weighing, self.op("Softmax", scores), values)
        return self.linear(self.reshape(self.op("Transpose<perm = [0, 2, 1, 3]>", mixed), batch, tokens, WIDTH))

    def kept_keys(self, mask):
        return self.op("Cast<to = 9>", self.op("Unsqueeze", mask, [1, 2]))

    def build(self):
        self.inputs["input_ids"] = ("int64", "batch", "tokens")
        self.inputs["attention_mask"] = ("int64", "batch", "total" if self.has_cache else "tokens")
        before = self.op("Squeeze", self.size('"past.0.key"', 2)) if self.has_cache else 0
        total = self.op("Add", before, self.op("Squeeze", self.size("input_ids", 1)))
        places, columns = self.op("Range", before, total, 1), self.op("Range", 0, total, 1)
        rows, kept, bias = self.op("Unsqueeze", places, [1]), self.kept_keys("attention_mask"), None
        if self.has_cache:
            kept = self.op("And", kept, self.op("LessOrEqual", columns, rows))
        if self.window:
            kept = self.op("And", kept, self.op("Greater", columns, self.op("Sub", rows, self.window)))

        stream = self.op("Gather", self.random.standard_normal((WORDS, WIDTH)), "input_ids")
        if self.positions == "learned":
            stream = self.op("Add", stream, self.op("Gather", self.random.standard_normal((POSITIONS, WIDTH)), places))
        elif self.positions == "rotary":
            angles = np.tile(np.arange(POSITIONS)[:, None] / 10 ** np.linspace(0, 2, SIZE // 2), 2)
            tables = [self.op("Gather", table, places) for table in (np.cos(angles), np.sin(angles))]
        else:
            gaps = self.op("Cast<to = 1>", self.op("Abs", self.op("Sub", columns, rows)))
            bias = self.op("Mul", gaps, -np.linspace(0.1, 0.4, HEADS).reshape(1, HEADS, 1, 1))
        masked = self.masker(kept, bias)
        if self.has_memory:
            self.inputs["encoder_hidden_states"] = ("float", "encoder_batch", "encoder_tokens", WIDTH)
            self.inputs["encoder_attention_mask"] = ("int64", "encoder_batch", "encoder_tokens")
            masked_memory = self.masker(self.kept_keys("encoder_attention_mask"))

        for layer in range(2):
            normed = self.norm(stream)
            queries, keys, values = (self.heads(normed, count) for count in (HEADS, self.groups, self.groups))
            if self.positions == "rotary":
                queries, keys = self.turned(queries, *tables), self.turned(keys, *tables)
            if self.has_cache:
                keys, values = self.cached(keys, f"{layer}.key"), self.cached(values, f"{layer}.value")
            stream = self.op("Add", stream, self.attend(queries, keys, values, masked, self.spelling))
            if self.has_memory:
                operands = map(self.heads, (self.norm(stream), "encoder_hidden_states", "encoder_hidden_states"))
                spelling = self.spelling.replace("folded", "split")  # folded heads cannot broadcast the batch
                stream = self.op("Add", stream, self.attend(*operands, masked_memory, spelling))
        self.lines.append(f"y = Identity({self.norm(stream)})")
        outputs = ["float[?,?,?] y", *(f"float[?,?,?,?] {name}" for name in self.outputs.values())]
        return model("\n".join(self.lines), f"({self.declared()}) => ({', '.join(outputs)})", **self.weights)

    def declared(self):
        def axis_name(number, axis, size):
            if isinstance(size, int) or self.names == "true":
                return str(size)
            return f"input_{number}_axis_{axis}" if self.names == "all different" else "length" if axis else "batch"

        return ", ".join(
            f'{elem}[{",".join(axis_name(number, *each) for each in enumerate(sizes))}] "{name}"'
            for number, (name, (elem, *sizes)) in enumerate(self.inputs.items())
        )

    def feeds(self, batch, tokens, past, padding="none", encoder_batch=None, encoder_tokens=None):
        past *= self.has_cache
        sizes = {"batch": batch, "tokens": tokens, "past": past, "total": past + tokens}
        sizes |= {"encoder_batch": encoder_batch or batch, "encoder_tokens": encoder_tokens or tokens}
        feeds = {}
        for name, (elem, *axes) in self.inputs.items():
            shape = [sizes.get(axis, axis) for axis in axes]
            if "mask" in name:
                feeds[name] = np.ones(shape, np.int64)
                padded = {"none": slice(0), "right": slice(-2, None), "left": slice(2), "holes": slice(1, 4, 2)}
                feeds[name][0, padded[padding]] = 0
            elif elem == "int64":
                feeds[name] = self.random.integers(WORDS, size=shape)
            else:
                feeds[name] = self.random.standard_normal(shape, np.float32)
        return feeds


def session(proto):
    options = onnxruntime.SessionOptions()
    options.enable_mem_reuse = False  # it goes by the names of axes, which some of these models give wrongly
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def real_tokens(output, mask):
    """What a padded token itself gives is of no use to anyone."""
    by_token = output.swapaxes(1, 2) if output.ndim == 4 else output
    return by_token[mask[:, -by_token.shape[1] :] == 1]


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_a_conversion_holds_on_what_its_samples_lack(seed):
    kind, options = CASES[seed]
    transformer = Transformer(kind, np.random.default_rng(seed))
    result = converted(transformer.proto, data=[transformer.feeds(2, 5, 0) for _ in range(2)], **options)
    assert result.report.verdict == "passed"
    assert not options or "Softmax" not in ops(result.model), result.report.unfused

    original, narrowed = session(transformer.proto), session(result.model)
    for sizes in {"any": ANY, "right": RIGHT, "none": UNPADDED}[options.get("padding", "any")]:
        feeds = transformer.feeds(*sizes)
        for expected, actual in zip(original.run(None, feeds), narrowed.run(None, feeds), strict=True):
            assert actual.shape == expected.shape, sizes
            assert np.isfinite(actual).all(), sizes
            real = [real_tokens(output, feeds["attention_mask"]) for output in (expected, actual)]
            assert max(map(relative_error, *real)) < 0.02, sizes
