"""Race `torch.compile` back ends: Kernweave, Inductor with freezing, and eager PyTorch.

Kernweave runs with its default options, which miss no write to a weight, and again with `freeze`.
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
from kernweave.reports.display import duration, table
from kernweave.support.errors import KernweaveError
from kernweave.timing.engine_process import Call, Feeds, Opener
from kernweave.timing.race import Entrant, race

HEADS = ["row", "error", "eager", "Inductor", "Kernweave", "speed", "spread"]
HEADS += ["frozen", "speed", "spread", "first: Inductor", "Kernweave", "frozen"]


def _engine(
    backend: str | None, options: dict[str, bool] | None, job: dict[str, Any], feeds: Feeds
) -> tuple[str, Opener]:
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

    def open_model() -> Call:
        run = torch.compile(module, backend=backend, options=options) if backend else module
        return lambda: [run(*inputs).numpy()]

    return str(torch.__version__), open_model


eager, inductor = partial(_engine, None, None), partial(_engine, "inductor", None)
kernweave = partial(_engine, "kernweave", {"fallback": False})
frozen = partial(_engine, "kernweave", {"fallback": False, "freeze": True})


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


def _entrant(name: str, row: Row, threads: int, folder: Path) -> Entrant:
    (own := folder / name).mkdir()
    environment = {
        "KERNWEAVE_CACHE_DIR": str(own / "kernweave"),
        "TORCHINDUCTOR_CACHE_DIR": str(own / "inductor"),
        "TORCHINDUCTOR_FREEZING": str(int(name == "inductor")),  # Dynamo reads it too
        "TMPDIR": str(own),  # Inductor keeps its precompiled headers here
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    engine = f"benchmarks.torch_compile:{name}"
    return Entrant(engine, Path(row.model), threads, environment=environment)


def _measure(row: Row, threads: int, rounds: int, folder: Path) -> list[str]:
    names = ("eager", "inductor", "kernweave", "frozen")
    entrants = {name: _entrant(name, row, threads, folder) for name in names}
    plain, theirs, *ours = race(entrants, row.feeds(), rounds).values()
    line = [row.name, f"{max(x.error_against(plain) for x in ours):.0e}"]
    line += [duration(x.seconds.median) for x in (plain, theirs)]
    for result in ours:
        speed = result.speed_over(theirs)
        line += [duration(result.seconds.median), f"{speed.median:.2f}x", f"{speed.spread:.0%}"]
    return line + [duration(x.load_seconds + x.first_call_seconds) for x in (theirs, *ours)]


def main() -> None:
    arguments, lines = _parse(), []
    for row in arguments.rows:
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
            lines.append(_measure(row, arguments.threads, arguments.rounds, Path(folder)))
        print(*lines[-1], sep="  ", file=sys.stderr)
    print(table([HEADS, *lines], "<" + ">" * (len(HEADS) - 1)))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
