"""Build real fp32 ONNX models with real inputs, for trying a converter on.

    python benchmarks/zoo.py OUT_DIR [NAME ...]

Each model lands in OUT_DIR/NAME as model.onnx, calib/*.npz (inputs a converter
may see) and eval/*.npz (inputs kept for judging its result).
Needs: torch transformers onnx onnxscript onnxruntime scikit-image (in a venv of their own).
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

TEXTS = [
    "The ferry left the harbour twenty minutes late because of fog.",
    "Summarize: The council met on Tuesday and voted to repair the old bridge, to widen the cycle "
    "lane along the river, and to put off the decision on the new library until the spring budget.",
    "Translate English to German: My sister keeps bees behind the house.",
    "What is the boiling point of water at the top of a high mountain?",
    "def area(r):\n    return 3.14159 * r * r  # circle",
    "I did not enjoy the film, although the music was wonderful and the cast tried hard.",
    "Invoice 4471 for $12,380.50 is due on 3 March; late payment costs 1.5% a month.",
    "Yes.",
    "A glacier moves slowly, grinding rock into flour that turns the lakes below it a milky blue.",
    "Answer the question: which is heavier, a kilogram of iron or a kilogram of feathers?",
    "Please restart the router, wait thirty seconds, and tell us whether the green light stays on.",
    "Translate English to French: The train to Lyon leaves from platform nine.",
    "She planted tomatoes, basil and three kinds of pepper, and the slugs ate all of them by June.",
    "No way!",
    "In 1969 two astronauts walked on the Moon while a third waited in orbit.",
    "Review: the battery lasts two days, the screen is dim, and the charger broke in a week.",
]
PHONEMES = [
    "ðə fˈɛɹi lˈɛft ðə hˈɑːɹbɚ.",
    "maɪ sˈɪstɚ kˈiːps bˈiːz bɪhˈaɪnd ðə hˈaʊs.",
    "plˈiːz wˈeɪt θˈɜːɾi sˈɛkəndz.",
    "ɐ ɡlˈeɪʃɚ mˈuːvz slˈoʊli.",
    "ðə tɹˈeɪn lˈiːvz æt nˈaɪn.",
    "ʃiː plˈæntᵻd təmˈeɪɾoʊz ɪn dʒˈuːn.",
    "wˌɪtʃ wˈʌn ɪz hˈɛviɚ?",
    "ðə ɡɹˈiːn lˈaɪt stˈeɪz ˈɑːn.",
]
LJSPEECH = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def text_batches(repo, keys=("input_ids", "attention_mask")):
    """Padded batches of two sentences, so that attention masks matter."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repo)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = (tokenizer(TEXTS[i : i + 2], padding=True, return_tensors="np") for i in range(0, len(TEXTS), 2))
    return [{key: batch[key].astype(np.int64) for key in keys} for batch in batches]


def photos(size=224):
    from skimage import color, data, transform

    names = ["astronaut", "chelsea", "coffee", "camera", "rocket", "coins", "hubble_deep_field", "brick"]
    feeds = []
    for name in names:
        image = getattr(data, name)()
        image = transform.resize(color.gray2rgb(image) if image.ndim == 2 else image, (size, size))
        image = (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        feeds.append({"pixel_values": image.transpose(2, 0, 1)[None].astype(np.float32)})
    return feeds


def piper_feeds(voice):
    """Noise scales are zero, which makes the voice deterministic."""
    config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", voice + ".json")).read_text())
    table = config["phoneme_id_map"]
    feeds = []
    for text in PHONEMES:
        ids = [*table["^"], 0, *(i for ch in text for i in (*table[ch], 0)), *table["$"]]
        feeds.append(
            {
                "input": np.array([ids], np.int64),
                "input_lengths": np.array([len(ids)], np.int64),
                "scales": np.array([0, 1, 0], np.float32),
            }
        )
    return feeds


def speech():
    """16 kHz waveforms, spoken by the piper voice."""
    import onnxruntime
    from scipy.signal import resample_poly

    session = onnxruntime.InferenceSession(hf_hub_download("rhasspy/piper-voices", LJSPEECH))
    waves = (session.run(None, feed)[0].ravel() for feed in piper_feeds(LJSPEECH))
    return [resample_poly(wave, 320, 441).astype(np.float32) for wave in waves]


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


MODELS = {
    "minilm": minilm,
    "resnet50": resnet50,
    "whisper-tiny-encoder": whisper_encoder,
    "flan-t5-small": lambda path: t5("google/flan-t5-small", path),
    "smollm2-135m": lambda path: causal_lm("HuggingFaceTB/SmolLM2-135M-Instruct", path),
    "piper-ljspeech": lambda path: piper(LJSPEECH, path),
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
