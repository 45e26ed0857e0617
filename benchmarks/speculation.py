"""What speculation gains: the time of replies with it, against the same replies without it."""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import numpy as np

from benchmarks.arguments import positive
from benchmarks.gguf_files import MODELS, gguf_file
from kernweave import Decoder, KernweaveError
from kernweave.generation.generation import Generation
from kernweave.reports.display import table
from kernweave.timing.race import Estimate

PROMPTS = {
    "explain": "Explain how vaccines train the immune system, for a reader who is no scientist.",
    "story": "Write a short story about a lighthouse keeper who finds a letter in a bottle.",
    "code": "Write a Python function that merges two sorted lists, and explain how it works.",
    "advice": "I am moving to a new city next month. How should I go about making friends there?",
}
# At the last temperature the text is noise, which no source can guess.
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 0.7, "top_p": 0.9},
    "noise": {"temperature": 3.0},
}
HEADS = ["sampling", "prompt", "plain tokens/s", "lookup", "draft", "spread", "guesses right"]
HEADS += ["tokens a step", "same reply"]
_TURN = 8  # tokens


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    add = parser.add_argument
    forms = "as Decoder takes it, or a GGUF file to make, such as smollm2-360m:Q8_0"
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help=forms)
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=forms)
    add("--precision", help="of the model (default: as it is stored)")
    add("--draft-precision", help="of the draft (default: as Decoder chooses)")
    add("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    add("--samplings", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    add("--generate", type=positive, default=96, help="the most tokens of a reply (default: 96)")
    add("--threads", type=positive, default=2, help="(default: 2)")
    add("--rounds", type=positive, default=3, help="alternating rounds a row (default: 3)")
    return parser.parse_args()


def _model(name: str) -> str:
    known, _, type = name.partition(":")
    return str(gguf_file(known, type)) if known in MODELS and type else name


def _in_turns(replies: list[Generation]) -> list[float]:
    """Returns each reply's seconds a token. They take short turns, so they meet the same load."""
    seconds, goal = [0.0] * len(replies), 0
    while not all(reply.report["stop_reason"] for reply in replies):
        goal += _TURN
        for number, reply in enumerate(replies):
            start = time.perf_counter()
            while len(reply.tokens) < goal and next(reply, None):
                pass
            seconds[number] += time.perf_counter() - start
    return [x / len(reply.tokens) for x, reply in zip(seconds, replies, strict=True)]


def _row(alone: Decoder, drafted: Decoder, prompt: str, rounds: int, **options: Any) -> list[str]:
    """Times each reply after its prefill. The draft reads the prompt within that time."""
    ways = [(alone, False), (alone, True), (drafted, True)]
    seconds, counts, same = np.zeros((rounds, len(ways))), np.zeros(3), True
    for seed in range(rounds):
        replies = [x.generate(prompt, seed=seed, speculate=on, **options) for x, on in ways]
        seconds[seed] = _in_turns(replies)
        same &= all(reply.tokens == replies[0].tokens for reply in replies)
        report = replies[-1].report
        counts += report["generated_tokens"], report["guessed_tokens"], report["accepted_guesses"]
    lookup, draft = (Estimate.of(list(seconds[:, 0] / seconds[:, way])) for way in (1, 2))
    tokens, guessed, right = counts
    return [
        f"{1 / np.median(seconds[:, 0]):.1f}",
        *(f"{x.median:.2f}x" for x in (lookup, draft)),
        f"{draft.spread:.0%}",
        f"{right:.0f} of {guessed:.0f}",
        f"{tokens / (tokens - right):.2f}",
        "yes" if same else "NO",
    ]


def main() -> None:
    given, rows = _parse(), []
    model, draft = _model(given.model), _model(given.draft)
    settings = {"precision": given.precision, "threads": given.threads}
    alone = Decoder(model, **settings)
    drafted = Decoder(model, draft=draft, draft_precision=given.draft_precision, **settings)
    for decoder in (alone, drafted):
        decoder.generate("Hello.", max_tokens=8).read()  # This pages the weights in.
    for sampling in given.samplings:
        options = SAMPLINGS[sampling] | {"max_tokens": given.generate}
        for prompt in given.prompts:
            figures = _row(alone, drafted, PROMPTS[prompt], given.rounds, **options)
            rows.append([sampling, prompt, *figures])
            print(*rows[-1], sep="  ", file=sys.stderr)
    print(table([HEADS, *rows], "<<" + ">" * (len(HEADS) - 2)))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks.speculation: {error}")
