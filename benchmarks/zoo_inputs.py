"""Real texts, photos and speech for the models of zoo.py."""
# ruff: noqa: RUF001 (phonetic symbols)

import json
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
