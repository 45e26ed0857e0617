"""Perplexity and file size of `int4` and `int8`, beside llama.cpp's quantised files."""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.arguments import positive
from benchmarks.gguf_files import MODELS, gguf_file
from benchmarks.prose import prose
from benchmarks.scoring import CHUNK, our_perplexity, peer_perplexity, prose_chunks
from kernweave import Decoder, KernweaveError
from kernweave.reports.display import duration, table

TRAINED = [name for name, model in MODELS.items() if isinstance(model, str)]
HEADS = ["model", "engine", "weights", "perplexity", "file MB", "compile"]
_SAMPLE_CHARACTERS = 20_000  # from the end of the text
_MOST_CHUNKS = 40  # With more, the scored tokens could reach the samples.


def _names(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    add = parser.add_argument
    add("--models", type=_names, default=TRAINED[:1], help=f"any of {', '.join(TRAINED)}")
    add("--precisions", type=_names, default=["f32", "int8", "int4"], help="ours, to compare")
    add("--types", type=_names, default=["Q8_0", "Q4_K_M"], help="of llama.cpp's GGUF files")
    add("--samples", action="store_true", help="also guide int8 and int4 by the text's last part")
    add("--our-gguf", action="store_true", help="also run the GGUF files in Kernweave")
    add("--chunks", type=positive, default=16, help=f"of {CHUNK} tokens (default: 16)")
    add("--threads", type=positive, default=2, help="for every engine (default: 2)")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(TRAINED):
        parser.error(f"--models takes {', '.join(TRAINED)}, not {min(unknown)}")
    if arguments.chunks > _MOST_CHUNKS:
        parser.error(f"--chunks is at most {_MOST_CHUNKS}")
    return arguments


def _megabytes(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:.1f}"


def _ours(
    model: str | Path,
    precision: str | None,
    samples: str | None,
    chunks: list[list[int]],
    threads: int,
) -> list[str]:
    """The size is that of the whole artifact, which has code but no tokenizer."""
    start = time.perf_counter()
    decoder = Decoder(model, precision=precision, samples=samples, threads=threads)
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
        decoder._engine.model.save(path := Path(folder, "model.kw"))
        return [f"{our_perplexity(decoder, chunks):.3f}", _megabytes(path), duration(seconds)]


def _measure(name: str, arguments: argparse.Namespace) -> Iterator[list[str]]:
    chunks, threads = prose_chunks(gguf_file(name, "BF16"), arguments.chunks), arguments.threads
    model, text = str(MODELS[name]), prose().read_text("utf-8")[-_SAMPLE_CHARACTERS:]
    for precision in arguments.precisions:
        yield ["Kernweave", precision, *_ours(model, precision, None, chunks, threads)]
    for precision in arguments.precisions if arguments.samples else ():
        if precision in ("int8", "int4"):
            found = _ours(model, precision, text, chunks, threads)
            yield ["Kernweave", f"{precision} with samples", *found]
    for type in arguments.types:
        theirs = peer_perplexity(path := gguf_file(name, type), len(chunks), threads)
        yield ["llama.cpp", type, f"{theirs:.3f}", _megabytes(path), ""]
        if arguments.our_gguf:
            yield ["Kernweave", type, *_ours(path, None, None, chunks, threads)]


def main() -> None:
    arguments, rows = _parse(), []
    for name in arguments.models:
        for row in _measure(name, arguments):
            rows.append([name, *row])
            print(*rows[-1], file=sys.stderr)
    print(table([HEADS, *rows], "<<<>>>"))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
