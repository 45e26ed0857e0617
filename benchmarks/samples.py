"""Real sentences and photographs, for judging what a narrow format does to a model's answers."""

from __future__ import annotations

from collections.abc import Iterable
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.models import MINILM, TOWER, Feeds, Row
from kernweave.support.errors import KernweaveError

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


def _tokenised(row: Row, texts: Iterable[str], most: int | None = None) -> list[Feeds]:
    from tokenizers import Tokenizer

    owner = "openai-community/gpt2" if row.model == "gpt2" else MINILM[0]  # MiniLM's is BERT's
    tokenizer = Tokenizer.from_file(hf_hub_download(owner, "tokenizer.json"))
    tokenizer.no_padding()
    if most:
        tokenizer.enable_truncation(most)
    names, feeds = row.feeds(), []
    for text in texts:
        ids = np.array([tokenizer.encode(text).ids])
        others = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        feeds.append({name: others.get(name, ids) for name in names})
    return feeds


def _pictures(row: Row, images: Iterable[np.ndarray]) -> list[Feeds]:
    from skimage import transform

    mean, deviation = _IMAGENET if row.model == "resnet50" else ([0.5] * 3, [0.5] * 3)
    size = row.feeds()["pixel_values"].shape[2:]
    scaled = ((transform.resize(x, size) - mean) / deviation for x in images)
    return [{"pixel_values": x.transpose(2, 0, 1)[None].astype("f4", order="C")} for x in scaled]


def _photographs() -> list[np.ndarray]:
    from skimage import data

    return [getattr(data, name)() for name in PHOTOGRAPHS]


def samples(row: Row) -> list[Feeds]:
    """A model that takes neither text nor pictures gets the noise that it is timed on."""
    timed = row.feeds()
    if "input_ids" in timed:
        return _tokenised(row, SENTENCES)
    return _pictures(row, _photographs()) if "pixel_values" in timed else [timed]


def _crop(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    side = int(min(image.shape[:2]) * rng.uniform(0.5, 1))
    top, left = (rng.integers(size - side + 1) for size in image.shape[:2])
    return image[top : top + side, left : left + side, :][:, :: rng.choice([1, -1])]


def many_samples(row: Row, count: int) -> list[Feeds]:
    """Returns distinct inputs of the size that the row is timed on.

    They are separate passages of Python's own manual, or random crops of the photographs.
    """
    timed, rng = row.feeds(), np.random.default_rng(0)
    if "input_ids" in timed:
        length = timed["input_ids"].shape[1]
        lines = dict.fromkeys(x.strip() for text in topics.values() for x in text.splitlines())
        words = " ".join(x for x in lines if x.count(" ") > 6).split()
        starts = length * rng.choice(len(words) // length, count, replace=False)
        return _tokenised(row, (" ".join(words[x : x + length]) for x in starts), length)
    if "pixel_values" not in timed:
        raise KernweaveError(f"{row.name} takes neither text nor pictures")
    images = _photographs()
    return _pictures(row, (_crop(rng, images[n]) for n in rng.integers(len(images), size=count)))


def answer(row: Row, output: np.ndarray) -> np.ndarray:
    """A sentence's embedding is the mean over its tokens. Logits count only up to a constant."""
    if row is TOWER:
        return np.asarray(output[0], np.float64)
    pooled = output[0].mean(0) if output.ndim == 3 else output[0] - output[0].mean()
    return np.asarray(pooled, np.float64)
