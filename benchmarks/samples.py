"""Real sentences and photographs, for judging what a narrow format does to a model's answers."""

from __future__ import annotations

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.models import MINILM, TOWER, Feeds, Row

SENTENCES = [
    "Cats sleep a lot.",
    "How do I reset my password?",
    "The train to the coast leaves at half past seven.",
    "Quarterly revenue rose by twelve percent, beating expectations.",
    "Whisk the eggs with the sugar until pale, then fold in the flour.",
    "A man is playing a guitar on stage while the crowd sings along.",
    "Mitochondria turn nutrients into the energy that a cell can use.",
    "The tenant shall give written notice no later than thirty days before the lease ends.",
    "I waited for an hour, the soup was cold, and nobody apologised; we will not be back.",
    "After three days of heavy rain the river burst its banks, and the council opened the school "
    "hall to the forty families whose homes had been flooded.",
]
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")  # these come with scikit-image
_IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def _sentences(row: Row) -> list[Feeds]:
    from tokenizers import Tokenizer

    owner = "openai-community/gpt2" if row.model == "gpt2" else MINILM[0]  # MiniLM's is BERT's
    tokenizer = Tokenizer.from_file(hf_hub_download(owner, "tokenizer.json"))
    tokenizer.no_padding()
    names, feeds = row.feeds(), []
    for text in SENTENCES:
        ids = np.array([tokenizer.encode(text).ids])
        others = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        feeds.append({name: others.get(name, ids) for name in names})
    return feeds


def samples(row: Row) -> list[Feeds]:
    """A model that takes neither text nor pictures gets the noise that it is timed on."""
    timed = row.feeds()
    if "input_ids" in timed:
        return _sentences(row)
    if "pixel_values" not in timed:
        return [timed]
    from skimage import data, transform

    mean, deviation = _IMAGENET if row.model == "resnet50" else ([0.5] * 3, [0.5] * 3)
    size = timed["pixel_values"].shape[2:]
    images = (transform.resize(getattr(data, name)(), size) for name in PHOTOGRAPHS)
    return [
        {"pixel_values": ((x - mean) / deviation).transpose(2, 0, 1)[None].astype("f4", order="C")}
        for x in images
    ]


def answer(row: Row, output: np.ndarray) -> np.ndarray:
    """A sentence's embedding is the mean over its tokens. Logits count only up to a constant."""
    if row is TOWER:
        return np.asarray(output[0], np.float64)
    pooled = output[0].mean(0) if output.ndim == 3 else output[0] - output[0].mean()
    return np.asarray(pooled, np.float64)
