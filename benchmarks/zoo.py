"""Build real fp32 ONNX models with real inputs, for trying a converter on.

    python benchmarks/zoo.py OUT_DIR [NAME ...]

Each model lands in OUT_DIR/NAME as model.onnx, calib/*.npz (inputs a converter
may see) and eval/*.npz (inputs kept for judging its result).
Needs, in a venv of their own: torch transformers==4.57.6 optimum-onnx diffusers==0.35.2 onnx onnxscript onnxruntime
scikit-image sentencepiece
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from zoo_inputs import LJSPEECH, TEXTS, photos, piper_feeds, speech, text_batches

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def export(model, feeds, path, output, *, dynamo, opset, dynamic=True, **extra):
    """Export with either of PyTorch's two exporters: users bring graphs from both."""
    import torch

    names = list(feeds[0])

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model

        def forward(self, a, b=None, c=None):
            return getattr(self.net(**dict(zip(names, (a, b, c), strict=False)), **extra), output)

    args = tuple(torch.from_numpy(feeds[0][name]) for name in names)
    options = {}
    if dynamic and dynamo:
        options["dynamic_shapes"] = [{1: torch.export.Dim.DYNAMIC} for _ in names]
    elif dynamic:
        options["dynamic_axes"] = {name: {0: "batch", 1: f"{name}_length"} for name in names}
    torch.onnx.export(
        Positional().eval(),
        args,
        str(path),
        input_names=names,
        output_names=[output],
        dynamo=dynamo,
        opset_version=opset,
        **options,
    )
    return feeds


def pretrained(kind, repo):
    import torch
    import transformers

    return getattr(transformers, kind).from_pretrained(repo, dtype=torch.float32, attn_implementation="eager").eval()


def t5(repo, path):
    feeds = text_batches(repo)
    for feed in feeds:
        feed["decoder_input_ids"] = np.pad(feed["input_ids"][:, :5], ((0, 0), (1, 0)))
    model = pretrained("AutoModelForSeq2SeqLM", repo)
    return export(model, feeds, path, "logits", dynamo=True, opset=18, use_cache=False)


def causal_lm(repo, path):
    model = pretrained("AutoModelForCausalLM", repo)
    return export(model, text_batches(repo), path, "logits", dynamo=True, opset=18, use_cache=False)


def piper(voice, path):
    shutil.copy(hf_hub_download("rhasspy/piper-voices", voice), path)
    return piper_feeds(voice)


def minilm(path):
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return text_batches("sentence-transformers/all-MiniLM-L6-v2", ("input_ids", "attention_mask", "token_type_ids"))


def resnet50(path):
    model = pretrained("AutoModelForImageClassification", "microsoft/resnet-50")
    return export(model, photos(), path, "logits", dynamo=False, opset=13, dynamic=False)


def whisper_encoder(path):
    from transformers import AutoFeatureExtractor

    features = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    feeds = [dict(features(wave, sampling_rate=16000, return_tensors="np")) for wave in speech()]
    model = pretrained("AutoModel", "openai/whisper-tiny").encoder
    return export(model, feeds, path, "last_hidden_state", dynamo=False, opset=14, dynamic=False)


def with_optimum(repo, task, path):
    from optimum.exporters.onnx import main_export

    with tempfile.TemporaryDirectory() as folder:
        main_export(repo, folder, task=task, do_validation=False)
        shutil.copy(Path(folder, "model.onnx"), path)


def cross_encoder(path):
    """Its attention takes its scale from a shape, as PyTorch's scaled_dot_product_attention is exported."""
    repo = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with_optimum(repo, "text-classification", path)
    return text_batches(repo, ("input_ids", "attention_mask", "token_type_ids"))


def resnet_name(name):
    """A weight's name in the ResNet of transformers, from its name in timm's, which would need torchvision."""
    part = {"conv": "convolution", "bn": "normalization"}
    name = re.sub(r"model\.(conv|bn)1\.", lambda m: f"model.embedder.embedder.{part[m[1]]}.", name)
    name = re.sub(r"\.layer(\d)\.", lambda m: f".encoder.stages.{int(m[1]) - 1}.layers.", name)
    name = re.sub(r"\.(conv|bn)(\d)\.", lambda m: f".layer.{int(m[2]) - 1}.{part[m[1]]}.", name)
    return name.replace("downsample.0", "shortcut.convolution").replace("downsample.1", "shortcut.normalization")


def detr(path):
    """Frozen batch norms, three kinds of attention, and boxes that only the paired logits make matter."""
    import torch
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig(
        num_labels=91,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        backbone=None,
        backbone_config=ResNetConfig(out_features=["stage4"]),
    )
    model, weights = (
        DetrForObjectDetection(config),
        load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors")),
    )
    model.load_state_dict({resnet_name(name): weight for name, weight in weights.items() if "num_batches" not in name})

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model

        def forward(self, pixel_values, pixel_mask):
            result = self.net(pixel_values, pixel_mask)
            return result.logits, result.pred_boxes

    feeds = [{**feed, "pixel_mask": np.ones((1, 320, 320), np.int64)} for feed in photos(320)[:6]]
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}, "pixel_mask": {0: "batch", 1: "height", 2: "width"}}
    torch.onnx.export(
        Detector().eval(),
        tuple(map(torch.from_numpy, feeds[0].values())),
        str(path),
        input_names=list(feeds[0]),
        output_names=["logits", "pred_boxes"],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    return feeds[::2] + feeds[1::2]


def unet(path):
    """Stable Diffusion's blocks at their real first width, with random weights."""
    import torch
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    model = UNet2DConditionModel(
        block_out_channels=(320, 320),
        layers_per_block=1,
        cross_attention_dim=128,
        attention_head_dim=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    rng = np.random.default_rng(0)
    feeds = [
        {
            "sample": rng.standard_normal((2, 4, 16, 16), "f"),
            "timestep": np.array([step], "f"),
            "encoder_hidden_states": rng.standard_normal((2, 77, 128), "f"),
        }
        for step in (981, 501, 21, 741, 261.5, 1)
    ]
    axes = {"sample": {0: "batch", 2: "height", 3: "width"}, "encoder_hidden_states": {0: "batch", 1: "tokens"}}
    torch.onnx.export(
        model.eval(),
        tuple(map(torch.from_numpy, feeds[0].values())),
        str(path),
        input_names=list(feeds[0]),
        output_names=["out_sample"],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    return feeds


def decoder_with_cache(repo, path):
    """For each of four prompts, the prompt and the step after it. Nothing is padded."""
    from transformers import AutoTokenizer

    with_optimum(repo, "text-generation-with-past", path)
    tokenizer, session, feeds = AutoTokenizer.from_pretrained(repo), onnxruntime.InferenceSession(path), []
    caches = [value for value in session.get_inputs() if value.name.startswith("past")]
    for text in TEXTS[:4]:
        ids, seen = tokenizer(text, return_tensors="np")["input_ids"].astype(np.int64), 0
        past = {value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), "f") for value in caches}
        for _ in range(2):
            total = seen + ids.shape[1]
            feeds.append(
                {
                    "input_ids": ids,
                    "attention_mask": np.ones((1, total), np.int64),
                    "position_ids": np.arange(seen, total)[None],
                    **past,
                }
            )
            logits, *present = session.run(None, feeds[-1])
            ids, seen, past = logits[:, -1:].argmax(-1), total, dict(zip(past, present, strict=True))
    return feeds


def four_bit(build, path):
    """The weights of its products in 4 bits, by onnxruntime's quantiser, as in the Hub's model_q4.onnx."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    feeds = build(path)
    quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=True)
    quantiser.process()
    onnx.save(quantiser.model.model, path)
    return feeds


MODELS = {
    "minilm": minilm,
    "resnet50": resnet50,
    "whisper-tiny-encoder": whisper_encoder,
    "flan-t5-small": lambda path: t5("google/flan-t5-small", path),
    "smollm2-135m": lambda path: causal_lm(SMOLLM2, path),
    "piper-ljspeech": lambda path: piper(LJSPEECH, path),
    "cross-encoder": cross_encoder,
    "detr": detr,
    "unet": unet,
    "smollm2-cache": lambda path: decoder_with_cache(SMOLLM2, path),
    "minilm-q4": lambda path: four_bit(minilm, path),
}


def main(models):
    out, names = Path(sys.argv[1]), sys.argv[2:] or list(models)
    for name in names:
        folder = out / name
        if (folder / "eval").is_dir():
            continue
        folder.mkdir(parents=True, exist_ok=True)
        feeds = models[name](folder / "model.onnx")
        half = len(feeds) // 2
        for part, samples in (("calib", feeds[:half]), ("eval", feeds[half:])):
            (folder / part).mkdir(exist_ok=True)
            for index, feed in enumerate(samples):
                np.savez(folder / part / f"{index}.npz", **feed)
        print("built", name, flush=True)


if __name__ == "__main__":
    main(MODELS)
