"""Race `torch.compile` back ends: Kernweave, Inductor with freezing, and eager PyTorch.

Each has its own process and empty caches. The time to the first result runs from the call of
`torch.compile`, so it includes tracing and imports of the back end, but not loading the model.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.arguments import named_rows, positive
from benchmarks.models import ROWS, Row, network_of, one_output
from kernweave.errors import KernweaveError
from kernweave.tools.display import duration, table
from kernweave.tools.engine_process import Call, Feeds, Opener
from kernweave.tools.race import Entrant, race

HEADS = ["row", "error", "eager", "Inductor", "Kernweave", "speed", "spread"]
HEADS += ["first: Inductor", "Kernweave", "share"]


def _engine(backend: str | None, job: dict[str, Any], feeds: Feeds) -> tuple[str, Opener]:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(job["threads"])
    torch.set_grad_enabled(False)
    module = one_output(network_of(job["model"]).float(), list(feeds))
    for parameter in module.parameters():
        # A mapped checkpoint may be unaligned, and whoever came first would pay for reading it.
        parameter.data = parameter.data.clone()
    inputs = [torch.from_numpy(array) for array in feeds.values()]
    options = {"fallback": False} if backend == "kernweave" else None

    def open_model() -> Call:
        run = torch.compile(module, backend=backend, options=options) if backend else module
        return lambda: [run(*inputs).numpy()]

    return str(torch.__version__), open_model


eager, inductor, kernweave = (partial(_engine, name) for name in (None, "inductor", "kernweave"))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_compile", description=__doc__)
    add = parser.add_argument
    add("--rows", type=named_rows, default="bert,vit,resnet50", help="(default: %(default)s)")
    add("--threads", type=positive, default=2, help="(default: 2)")
    add("--rounds", type=positive, default=15, help="(default: 15)")
    arguments = parser.parse_args()
    for row in arguments.rows:
        if row not in ROWS or row.model == "minilm":
            parser.error(f"the row {row.name!r} has no PyTorch model")
    return arguments


def _measure(row: Row, threads: int, rounds: int, folder: Path) -> list[str]:
    environment = {
        "KERNWEAVE_CACHE_DIR": str(folder / "kernweave"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCHINDUCTOR_FREEZING": "1",
        "TMPDIR": str(folder),  # Inductor keeps its precompiled headers here
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    entrants = {
        name: Entrant(
            f"benchmarks.torch_compile:{name}", Path(row.model), threads, environment=environment
        )
        for name in ("eager", "inductor", "kernweave")
    }
    plain, theirs, ours = race(entrants, row.feeds(), rounds).values()
    speed = ours.speed_over(theirs)
    firsts = [x.load_seconds + x.first_call_seconds for x in (theirs, ours)]
    return [
        row.name,
        f"{ours.error_against(plain):.0e}",
        *(duration(x.seconds.median) for x in (plain, theirs, ours)),
        f"{speed.median:.2f}x",
        f"{speed.spread:.0%}",
        *map(duration, firsts),
        f"{firsts[1] / firsts[0]:.0%}",
    ]


def main() -> None:
    arguments, lines = _parse(), []
    for row in arguments.rows:
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
            lines.append(_measure(row, arguments.threads, arguments.rounds, Path(folder)))
        print(*lines[-1], sep="  ", file=sys.stderr)
    print(table([HEADS, *lines], "<>>>>>>>>>"))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
