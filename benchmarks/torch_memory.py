"""Measure `generate` under `torch.compile`: its peak memory, its cache and its speed.

One call generates for a single prompt, for a batch and with a beam search, for which PyTorch traces
many graphs with the same weights. Each engine runs in a process of its own, first with an empty
cache and then with the one that this left. The command fails if the tokens differ from eager
PyTorch's, if memory peaks at twice eager's or more, or if the cache has more than one copy.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.arguments import positive
from kernweave.reports.display import duration, table
from kernweave.support.errors import KernweaveError
from kernweave.timing.engine_process import Call, Feeds, Opener
from kernweave.timing.race import Entrant, Result, race

HEADS = ["engine", "cache", "peak MB", "of eager", "cache MB", "copies", "first", "call", "speed"]
HEADS += ["spread", "tokens"]
_PROMPTS = ["The weather today is", "A compiler turns a program into", "Once"]
_MOST_MEMORY, _MOST_COPIES = 2, 1.1  # Code and padding add a little to one copy.


def _network(name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name).eval()


def _engine(
    options: dict[str, bool] | None, job: dict[str, Any], feeds: Feeds
) -> tuple[str, Opener]:
    import torch
    import transformers

    torch.set_num_threads(job["threads"])
    network = _network(job["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def generate(prompts: int, beams: int) -> Any:
        return network.generate(
            **tokenizer(_PROMPTS[:prompts], return_tensors="pt", padding=True),
            max_new_tokens=int(feeds["tokens"]),
            num_beams=beams,
            do_sample=False,
            pad_token_id=tokenizer.pad_token_id,
        ).numpy()

    def open_model() -> Call:
        if options is not None:
            network.forward = torch.compile(network.forward, backend="kernweave", options=options)
        return lambda: [generate(1, 1), generate(3, 1), generate(2, 3)]

    return str(torch.__version__), open_model


eager = partial(_engine, None)
kernweave = partial(_engine, {"fallback": False})
frozen = partial(_engine, {"fallback": False, "freeze": True})


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_memory", description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="(default: %(default)s)")
    add("--tokens", type=positive, default=12, help="new tokens (default: 12)")
    add("--threads", type=positive, default=2, help="(default: 2)")
    add("--rounds", type=positive, default=3, help="(default: 3)")
    return parser.parse_args()


def _line(result: Result, plain: Result, cache: Path, weight_bytes: int) -> tuple[list[str], bool]:
    """Returns an engine's figures, and whether they are within the limits."""
    cached = sum(path.stat().st_size for path in cache.glob("*"))
    memory, copies = result.peak_bytes / plain.peak_bytes, cached / weight_bytes
    agrees = all(map(np.array_equal, result.outputs, plain.outputs))
    speed = result.speed_over(plain)
    line = [
        f"{result.peak_bytes / 1e6:.0f}",
        f"{memory:.2f}x",
        f"{cached / 1e6:.0f}",
        f"{copies:.2f}",
    ]
    line += map(duration, (result.first_call_seconds, result.seconds.median))
    line += [f"{speed.median:.2f}x", f"{speed.spread:.0%}", "same" if agrees else "differ"]
    return line, agrees and memory < _MOST_MEMORY and copies <= _MOST_COPIES


def main() -> None:
    arguments, lines, failed = _parse(), [], []
    weight_bytes = sum(x.nbytes for x in _network(arguments.model).parameters())
    with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
        entrants = {
            name: Entrant(
                f"benchmarks.torch_memory:{name}",
                Path(arguments.model),
                arguments.threads,
                environment={
                    "KERNWEAVE_CACHE_DIR": str(Path(folder, name)),
                    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
                },
            )
            for name in ("eager", "kernweave", "frozen")
        }
        for cache in ("cold", "warm"):
            results = race(entrants, {"tokens": np.array(arguments.tokens)}, arguments.rounds)
            for name, result in results.items():
                line, passes = _line(result, results["eager"], Path(folder, name), weight_bytes)
                lines.append([name, cache, *line])
                failed += [] if passes else [f"{name} with a {cache} cache"]
    print(table([HEADS, *lines], "<<" + ">" * (len(HEADS) - 2)))
    if failed:
        sys.exit(f"benchmarks: past a limit: {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
