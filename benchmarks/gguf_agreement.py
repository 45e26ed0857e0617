"""Whether Kernweave and llama.cpp give the same tokens and perplexity for the same GGUF file.

llama.cpp writes a greedy reply to each prompt. Kernweave reads that reply a token at a time, and so
does llama.cpp with flash attention turned off, which shows how far it agrees with itself. A margin
is the amount by which llama.cpp's logit for its own token exceeds that for the other's choice.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import llama_cpp, scoring
from benchmarks.arguments import positive
from benchmarks.gguf_files import MODELS, gguf_file
from benchmarks.prose import prose
from kernweave import Decoder, KernweaveError
from kernweave.reports.display import table

HEADS = ["model", "type", "perplexity", "llama.cpp", "gap", "same replies", "same tokens", "margin"]
HEADS += ["its own: replies", "tokens", "margin"]
PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Tell a short story about a lighthouse keeper.",
    "What is 17 times 23? Show your working.",
    "Translate into French: The library closes at six on Sundays.",
    "List five things to pack for a week in the mountains, with a reason for each.",
    "Explain the causes of the First World War.",
    "Write a polite letter that asks a landlord to repair a window.",
)

Feed = Callable[[list[int]], np.ndarray]  # adds tokens to a sequence, and gives the last's logits


class Reply(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logits: list[np.ndarray]  # from which each token was chosen


def _parse() -> argparse.Namespace:
    name = "python -m benchmarks.gguf_agreement"
    parser = argparse.ArgumentParser(prog=name, description=__doc__)
    trained = [model for model, source in MODELS.items() if isinstance(source, str)]
    add = parser.add_argument
    add("--models", nargs="+", choices=trained, default=["smollm2-135m", "granite-350m"])
    add("--types", nargs="+", default=["BF16", "Q8_0", "Q4_0", "Q4_K_M"], help="of llama-quantize")
    add("--chunks", type=positive, default=8, help="of 512 tokens of prose (default: 8)")
    add("--prompts", type=positive, default=len(PROMPTS), help="to reply to (default: all 8)")
    add("--tokens", type=positive, default=48, help="the most in a reply (default: 48)")
    add("--threads", type=positive, default=2, help="for both engines (default: 2)")
    return parser.parse_args()


def _greedy(feed: Feed, prompt: list[int], most: int, ends: Callable[[int], bool]) -> Reply:
    reply = Reply(prompt, [], [])
    while len(reply.tokens) < most and not any(map(ends, reply.tokens[-1:])):
        reply.logits.append(feed(reply.tokens[-1:] or prompt))
        reply.tokens.append(int(reply.logits[-1].argmax()))
    return reply


def _agreement(who: str, start: Callable[[], Feed], replies: list[Reply]) -> list[str]:
    """The cells for one engine. Each place where it would have chosen otherwise is printed."""
    margins, same = [], 0
    for number, (prompt, tokens, logits) in enumerate(replies):
        feed, steps = start(), [prompt, *([token] for token in tokens[:-1])]
        choices = [int(feed(step).argmax()) for step in steps]
        same += choices == tokens
        for place in np.flatnonzero(np.array(choices) != tokens):
            margins.append(logits[place][tokens[place]] - logits[place][choices[place]])
            where = f"reply {number}, token {place}"
            print(f"  {who} parts at {where}, by a margin of {margins[-1]:.3f}", file=sys.stderr)
    total = sum(len(reply.tokens) for reply in replies)
    return [
        f"{same}/{len(replies)}",
        f"{total - len(margins)}/{total}",
        f"{max(margins or [0]):.2f}",
    ]


def _cells(path: Path, given: argparse.Namespace) -> list[str]:
    decoder = Decoder(path, threads=given.threads)

    def prompt_of(text: str, chat: bool) -> list[int]:
        return decoder.generate(text, max_tokens=0, chat=chat).state.tokens

    def peer(flash: bool) -> Feed:
        return llama_cpp.sequence(path, given.threads, 256 + given.tokens, flash)

    sample = prose().read_text("utf-8")[:2000]
    if prompt_of(sample, False) != llama_cpp.tokens_of(path, sample):
        raise KernweaveError(f"{path}: the two engines split the prose into different tokens")
    ours = scoring.our_perplexity(decoder, scoring.prose_chunks(path, given.chunks))
    theirs = scoring.peer_perplexity(path, given.chunks, given.threads)
    replies = [
        _greedy(peer(True), prompt_of(text, True), given.tokens, llama_cpp.ends_reply(path))
        for text in PROMPTS[: given.prompts]
    ]
    cells = [f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"]
    cells += _agreement("Kernweave", lambda: decoder.start().feed, replies)
    return cells + _agreement("llama.cpp", lambda: peer(False), replies)


def main() -> None:
    given, rows = _parse(), []
    for model in given.models:
        for kind in given.types:
            rows.append([model, kind, *_cells(gguf_file(model, kind), given)])
            print(*rows[-1], sep="  ", file=sys.stderr)
    print(table([HEADS, *rows], "<<" + ">" * (len(HEADS) - 2)))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks.gguf_agreement: {error}")
