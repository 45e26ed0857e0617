"""Perplexity on natural prose, by Kernweave and by `llama-perplexity`, over the same tokens.

The text is cut into chunks, and the second half of each is scored.
"""

from __future__ import annotations

import math
import re
import subprocess
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp
from benchmarks.prose import prose
from kernweave import Decoder, KernweaveError

CHUNK = 512  # tokens


def prose_chunks(path: Path, count: int) -> list[list[int]]:
    """The chunks that llama.cpp scores for a GGUF file. Each starts with any BOS token."""
    tokens, opening = (llama_cpp.tokens_of(path, x) for x in (prose().read_text("utf-8"), ""))
    starts = range(0, len(tokens) - CHUNK + 1, CHUNK)[:count]
    return [opening + tokens[start + len(opening) : start + CHUNK] for start in starts]


def our_perplexity(decoder: Decoder, chunks: list[list[int]]) -> float:
    losses, scored = [], CHUNK // 2 - 1
    for chunk in chunks:
        logits = decoder.start().feed(chunk[:-1], logits=scored)
        logits -= logits.max(1, keepdims=True)
        totals = np.exp(logits).sum(1, dtype=np.float64)
        losses.append(np.log(totals) - logits[np.arange(scored), chunk[-scored:]])
    return math.exp(np.mean(losses))


def peer_perplexity(path: Path, count: int, threads: int) -> float:
    options = f"-c {CHUNK} -b {CHUNK} --chunks {count} -t {threads} --no-escape --no-warmup"
    command = [llama_cpp.program("llama-perplexity"), "-m", path, "-f", prose(), *options.split()]
    done = subprocess.run([*map(str, command)], capture_output=True, errors="replace")
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)):
        raise KernweaveError(f"llama-perplexity failed on {path}: {done.stderr.strip()[-500:]}")
    return float(found[1])
