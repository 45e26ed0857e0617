"""Downloads or makes the models and inputs that the programs read, once."""

from __future__ import annotations

import json
import shutil
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.apps import programs
from benchmarks.models import MINILM, PUBLISHED
from benchmarks.samples import SENTENCES

_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def _download(repository: str, file: str, path: Path) -> None:
    shutil.copyfile(hf_hub_download(repository, file), path)


def _sentences(path: Path) -> None:
    path.write_text(json.dumps(SENTENCES))


def _voices(path: Path) -> None:
    """A voice is a style for each number of phonemes. This one is the same random style."""
    style = np.random.default_rng(0).normal(0, 0.1, (1, 1, 256)).astype(np.float32)
    np.savez(path, random=style.repeat(510, axis=0))


def _speech(path: Path) -> None:
    """Has Piper read some of the sentences aloud, at 16 kHz and with silence around them."""
    from scipy.signal import resample_poly

    spoken = programs.piper(path.parent)()
    clips = (resample_poly(spoken[number], 16000, 22050) for number in programs.SPOKEN)
    np.savez(path, *(np.pad(clip, 8000).astype(np.float32) for clip in clips))


def _pages(path: Path) -> None:
    """Prints the sentences on pages of several sizes."""
    from PIL import Image, ImageDraw, ImageFont

    path.mkdir()
    for count, letters, size in (2, 40, 28), (5, 48, 24), (7, 30, 32), (10, 72, 22):
        lines = textwrap.wrap(" ".join(SENTENCES[:count]), letters)
        page = Image.new("RGB", (letters * size * 3 // 5, 2 * size * (len(lines) + 1)), "white")
        font = ImageFont.load_default(size)
        ImageDraw.Draw(page).text((size, size), "\n".join(lines), "black", font, spacing=size)
        page.save(path / f"{count:02}.png")


def _fastembed(path: Path) -> None:
    path.mkdir()
    names = "config", "tokenizer", "tokenizer_config", "special_tokens_map"
    for file in MINILM[1], *(f"{name}.json" for name in names):
        _download(MINILM[0], file, path / Path(file).name)


def _sentence_transformers(path: Path) -> None:
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    SentenceTransformer(name, backend="onnx", model_kwargs={"export": True}).save(str(path))


def _export(kind: str, repository: str, path: Path) -> None:
    import optimum.onnxruntime
    from transformers import AutoProcessor

    model = getattr(optimum.onnxruntime, kind).from_pretrained(repository, export=True)
    model.save_pretrained(path)
    AutoProcessor.from_pretrained(repository).save_pretrained(path)


_MAKERS: dict[str, Callable[[Path], None]] = {
    "sentences.json": _sentences,
    "piper.onnx": partial(_download, *PUBLISHED["piper"]),
    "piper.onnx.json": partial(_download, PUBLISHED["piper"][0], PUBLISHED["piper"][1] + ".json"),
    "kokoro.onnx": partial(_download, _KOKORO, "onnx/model.onnx"),
    "kokoro-int8.onnx": partial(_download, _KOKORO, "onnx/model_quantized.onnx"),
    "voices.npz": _voices,
    "speech.npz": _speech,
    "pages": _pages,
    "fastembed": _fastembed,
    "sentence-transformers": _sentence_transformers,
    "distilgpt2": partial(_export, "ORTModelForCausalLM", "distilbert/distilgpt2"),
    "t5-small": partial(_export, "ORTModelForSeq2SeqLM", "google-t5/t5-small"),
    "whisper-tiny": partial(_export, "ORTModelForSpeechSeq2Seq", "openai/whisper-tiny"),
}


def prepare(folder: Path) -> None:
    """Makes the files that the folder lacks. A file gets its name only when it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, make in _MAKERS.items():
        if not (folder / name).exists():
            shutil.rmtree(unfinished := folder / f"unfinished-{name}", ignore_errors=True)
            make(unfinished)
            unfinished.rename(folder / name)
