"""Race `torch.compile` back ends: Kernweave, Inductor with freezing, and eager PyTorch.

Kernweave runs with its default options, which miss no write to a weight, and again with `freeze`.
Each has its own process and empty caches. The time to the first result runs from the call of
`torch.compile`, so it includes tracing and imports of the back end, but not loading the model.
It is then measured again in new processes, with full caches. There Inductor runs without freezing,
which would keep it from using most of its cache.
"""

from __future__ import annotations

import argparse
import os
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
from kernweave.timing.race import Entrant, Estimate, Result, race

HEADS = ["row", "error", "eager", "Inductor", "Kernweave", "speed", "spread"]
HEADS += ["frozen", "speed", "spread", "first: Inductor", "Kernweave", "frozen"]
WARM_HEADS = ["row", "warm: Inductor", "Kernweave", "speed", "spread"]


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
unfrozen = inductor  # `_entrant` turns freezing on by the name
kernweave = partial(_engine, "kernweave", {"fallback": False})
frozen = partial(_engine, "kernweave", {"fallback": False, "freeze": True})


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_compile", description=__doc__)
    add = parser.add_argument
    add("--rows", type=named_rows, default="bert,vit,resnet50", help="(default: %(default)s)")
    add("--threads", type=positive, default=2, help="(default: 2)")
    add("--rounds", type=positive, default=15, help="(default: 15)")
    add("--starts", type=positive, default=3, help="warm starts of each back end (default: 3)")
    add("--warm", type=Path, metavar="FOLDER", help="time only warm starts, with caches kept here")
    arguments = parser.parse_args()
    for row in arguments.rows:
        if row not in ROWS or row.model == "minilm":
            parser.error(f"the row {row.name!r} has no PyTorch model")
    return arguments


def _given_path() -> list[str]:
    return [x for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x]


def _entrant(name: str, row: Row, threads: int, folder: Path) -> Entrant:
    (own := folder / name).mkdir(parents=True, exist_ok=True)
    environment = {
        "KERNWEAVE_CACHE_DIR": str(own / "kernweave"),
        "TORCHINDUCTOR_CACHE_DIR": str(own / "inductor"),
        "TORCHINDUCTOR_FREEZING": str(int(name == "inductor")),  # Dynamo reads it too
        "TMPDIR": str(own),  # Inductor keeps its precompiled headers here
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *_given_path()]),
    }
    engine = f"benchmarks.torch_compile:{name}"
    return Entrant(engine, Path(row.model), threads, environment=environment)


def _to_first_result(result: Result) -> float:
    return result.load_seconds + result.first_call_seconds


def _measure(row: Row, threads: int, rounds: int, folder: Path) -> list[str]:
    names = ("eager", "inductor", "kernweave", "frozen")
    entrants = {name: _entrant(name, row, threads, folder) for name in names}
    plain, theirs, *ours = race(entrants, row.feeds(), rounds).values()
    line = [row.name, f"{max(x.error_against(plain) for x in ours):.0e}"]
    line += [duration(x.seconds.median) for x in (plain, theirs)]
    for result in ours:
        speed = result.speed_over(theirs)
        line += [duration(result.seconds.median), f"{speed.median:.2f}x", f"{speed.spread:.0%}"]
    return line + [duration(_to_first_result(x)) for x in (theirs, *ours)]


def _measure_warm(row: Row, threads: int, starts: int, folder: Path) -> list[str]:
    """Times first results in alternating processes. Caches that `folder` lacks are filled first."""

    def start(name: str) -> float:
        results = race({name: _entrant(name, row, threads, folder)}, row.feeds(), 0)
        return _to_first_result(results[name])

    names = ("unfrozen", "kernweave")
    for name in names:
        if not (folder / name).exists():
            start(name)
    times = [(start(names[0]), start(names[1])) for _ in range(starts)]
    medians = [duration(Estimate.of(x).median) for x in zip(*times, strict=True)]
    speed = Estimate.of([theirs / ours for theirs, ours in times])
    return [row.name, *medians, f"{speed.median:.2f}x", f"{speed.spread:.0%}"]


def main() -> None:
    arguments, lines, warm_lines = _parse(), [], []
    for row in arguments.rows:
        with tempfile.TemporaryDirectory(prefix="kernweave-") as scratch:
            folder = Path(arguments.warm or scratch, row.name).absolute()
            if not arguments.warm:
                lines.append(_measure(row, arguments.threads, arguments.rounds, folder))
                print(*lines[-1], sep="  ", file=sys.stderr)
            warm_lines.append(_measure_warm(row, arguments.threads, arguments.starts, folder))
        print(*warm_lines[-1], sep="  ", file=sys.stderr)
    for heads, body in ((HEADS, lines), (WARM_HEADS, warm_lines)):
        if body:
            print(table([heads, *body], "<" + ">" * (len(heads) - 1)))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
