"""A short program for each package, written as its own documentation suggests.

Nothing here knows of Kernweave. Each function loads a package's model, and returns a function that
goes once through inputs of several sizes and returns the results as arrays.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Pass = Callable[[], list[np.ndarray]]
SPOKEN = (1, 4, 7)  # Speech takes long, so it gets only these sentences.
KOKORO_FILES = {"kokoro-onnx": "kokoro.onnx", "kokoro-onnx-int8": "kokoro-int8.onnx"}
_NEW_TOKENS = 32


def _sentences(folder: Path) -> list[str]:
    return list(json.loads((folder / "sentences.json").read_bytes()))


def _batches(folder: Path) -> list[list[str]]:
    """Single queries, small batches, and paragraphs."""
    texts = _sentences(folder)
    paragraphs = [" ".join(texts[start:]) for start in (0, 3, 6)]
    return [*([text] for text in texts), texts[:3], texts[2:], paragraphs]


def _recordings(folder: Path) -> list[np.ndarray]:
    with np.load(folder / "speech.npz") as recordings:
        return list(recordings.values())


def piper(folder: Path) -> Pass:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / "piper.onnx")
    # The noise is still drawn, but it is scaled to nothing, so that two runs can be compared.
    settings = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    texts = _sentences(folder)
    return lambda: [x.audio_float_array for text in texts for x in voice.synthesize(text, settings)]


def kokoro(file: str, folder: Path) -> Pass:
    from kokoro_onnx import Kokoro

    model = Kokoro(str(folder / file), str(folder / "voices.npz"))
    texts = [_sentences(folder)[number] for number in SPOKEN]
    return lambda: [model.create(text, "random")[0] for text in texts]


def rapidocr(folder: Path) -> Pass:
    from rapidocr import RapidOCR

    reader = RapidOCR(params={"Global.log_level": "error"})

    def read(page: Path) -> list[np.ndarray]:
        result = reader(page)
        return [np.array(result.txts), np.array(result.scores), result.boxes]

    return lambda: [x for page in sorted((folder / "pages").iterdir()) for x in read(page)]


def silero_vad(folder: Path) -> Pass:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)
    recordings = [torch.from_numpy(x) for x in _recordings(folder)]

    def detect(audio: Any) -> list[np.ndarray]:
        spans = [(x["start"], x["end"]) for x in get_speech_timestamps(audio, model)]
        return [np.array(spans), model.audio_forward(audio, 16000).numpy()]

    return lambda: [x for audio in recordings for x in detect(audio)]


def fastembed(folder: Path) -> Pass:
    from fastembed import TextEmbedding

    name, files = "sentence-transformers/all-MiniLM-L6-v2", str(folder / "fastembed")
    model, batches = TextEmbedding(name, specific_model_path=files), _batches(folder)
    return lambda: [np.array(list(model.embed(batch))) for batch in batches]


def sentence_transformers(folder: Path) -> Pass:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder / "sentence-transformers"), backend="onnx")
    batches = _batches(folder)
    return lambda: [model.encode(batch) for batch in batches]


def _generating(kind: str, prefix: str, files: Path) -> Pass:
    import optimum.onnxruntime
    from transformers import AutoTokenizer

    model = getattr(optimum.onnxruntime, kind).from_pretrained(files)
    tokenizer = AutoTokenizer.from_pretrained(files)
    texts = [prefix + text for text in _sentences(files.parent)[1::2]]
    settings = {"max_new_tokens": _NEW_TOKENS, "pad_token_id": model.config.eos_token_id}
    return lambda: [
        model.generate(**tokenizer(text, return_tensors="pt"), **settings).numpy() for text in texts
    ]


def distilgpt2(folder: Path) -> Pass:
    return _generating("ORTModelForCausalLM", "", folder / "distilgpt2")


def t5_small(folder: Path) -> Pass:
    return _generating("ORTModelForSeq2SeqLM", "translate English to German: ", folder / "t5-small")


def whisper_tiny(folder: Path) -> Pass:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder / "whisper-tiny")
    processor = AutoProcessor.from_pretrained(folder / "whisper-tiny")
    recordings = _recordings(folder)

    def transcribe(audio: np.ndarray) -> np.ndarray:
        inputs = processor(audio, sampling_rate=16000, return_tensors="pt")
        return np.asarray(model.generate(**inputs, language="en"))

    return lambda: [transcribe(audio) for audio in recordings]


PROGRAMS: dict[str, Callable[[Path], Pass]] = {
    "piper-tts": piper,
    **{name: partial(kokoro, file) for name, file in KOKORO_FILES.items()},
    "rapidocr": rapidocr,
    "silero-vad": silero_vad,
    "fastembed": fastembed,
    "sentence-transformers": sentence_transformers,
    "optimum-distilgpt2": distilgpt2,
    "optimum-t5-small": t5_small,
    "optimum-whisper-tiny": whisper_tiny,
}


def engine(job: dict[str, Any], feeds: object) -> tuple[str, Callable[[], Pass]]:
    """A race's engine, whose model is the folder of files joined with a program's name.

    It reports the module that really provides the sessions in place of a version.
    """
    import onnxruntime

    path = Path(job["model"])
    return onnxruntime.InferenceSession.__module__, lambda: PROGRAMS[path.name](path.parent)
