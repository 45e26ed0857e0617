"""Check Kernweave's results on a GPU, and race it against PyTorch eager and torch.compile."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

from benchmarks.akg.corpus import CORPUS, large_kernels
from benchmarks.akg.report import short_name
from benchmarks.arguments import positive
from benchmarks.cuda import report
from benchmarks.cuda.cases import DTYPES
from benchmarks.cuda.measure import Figures, Settings, measure
from benchmarks.cuda.networks import NETWORKS
from kernweave.cli.destination import check_destination
from kernweave.reports.display import counted, to_json
from kernweave.runtime.targets import chosen_target, gpu_here
from kernweave.support.errors import KernweaveError
from kernweave.support.output_files import atomic_write

_Job = tuple[str, Path | None]  # a row's name, and its description if it is AKG's
_CHOICES = f"{', '.join(NETWORKS)}, networks, akg or akg:SUBSTRING"


def _row_names(text: str) -> list[str]:
    names = [x for name in text.split(",") for x in (NETWORKS if name == "networks" else [name])]
    for name in names:
        if name not in NETWORKS and name.partition(":")[0] != "akg":
            raise argparse.ArgumentTypeError(f"no row {name!r}; choose from {_CHOICES}")
    return list(dict.fromkeys(names))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    add = parser.add_argument
    add("--rows", type=_row_names, help=f"with commas between: {_CHOICES} (default: all)")
    add("--dtype", choices=DTYPES, default="f16", help="of the networks (default: f16)")
    add("--rounds", type=positive, default=7, help="alternating rounds a row (default: 7)")
    add("--corpus", type=Path, metavar="DIR", help="a folder of AKG descriptions")
    add("--exporter", choices=("torchscript", "dynamo"), help="default: dynamo only for bf16")
    add("--kernels", action="store_true", help="also time each of Kernweave's kernels")
    add("--json", type=Path, metavar="FILE", help="write every figure here, after each row")
    arguments = parser.parse_args(argv)
    # TorchScript's exporter is the quicker, but fails on attention in bfloat16.
    arguments.exporter = arguments.exporter or (
        "dynamo" if arguments.dtype == "bf16" else "torchscript"
    )
    return arguments


def _jobs(names: list[str] | None, corpus: Path | None) -> list[_Job]:
    if names is None:
        names = [*NETWORKS, "akg"]
        if corpus is None and not CORPUS.is_dir():
            print(f"skipping AKG's kernels: there is no {CORPUS}; see --corpus", file=sys.stderr)
            names.pop()
    parts = [name.partition(":")[2] for name in names if name not in NETWORKS]
    paths = large_kernels(corpus or CORPUS, parts) if parts else []
    networks: list[_Job] = [(name, None) for name in names if name in NETWORKS]
    return networks + [(short_name(path.stem), path) for path in paths]


def _torch_device() -> str:
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise KernweaveError(f"{package} is not installed; add it with `pip install {package}`")
    import torch

    if not torch.cuda.is_available():
        raise KernweaveError(
            f"torch {torch.__version__} cannot use the GPU; install a CUDA build for this driver"
        )
    return "cuda"


def _new_worker() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _measure_all(jobs: Sequence[_Job], settings: Settings) -> Iterator[Figures]:
    """A kernel's fault spoils CUDA for its whole process, so a failure gets the rest a new one."""
    waiting = list(jobs)
    while waiting:
        with _new_worker() as worker:
            while waiting:
                name, description = waiting.pop(0)
                try:
                    row = worker.submit(measure, name, description, settings).result()
                except BrokenExecutor:
                    row = Figures(name, description is None, failures=["its process crashed"])
                yield row
                if row.failures:
                    break


def main(argv: Sequence[str] | None = None) -> int:
    arguments, gpu = _parse(argv), gpu_here()
    if arguments.json:
        check_destination(arguments.json, "")
    jobs = _jobs(arguments.rows, arguments.corpus)
    settings = Settings(
        arguments.dtype, arguments.rounds, arguments.exporter, arguments.kernels, _torch_device()
    )
    machine = {"gpu": gpu.name, "target": chosen_target("cuda").name, "cuda": gpu.cuda_version}
    machine |= {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    rows = []
    for row in _measure_all(jobs, settings):
        rows.append(row)
        print(report.progress_line(row), file=sys.stderr)
        if arguments.json:  # a run that is cut short keeps what it had
            with atomic_write(arguments.json) as file:
                file.write(to_json(machine | asdict(settings) | report.as_json(rows)).encode())

    for row in rows:
        if row.kernels:
            print(report.kernel_table(row), end="\n\n")
    print(
        "{gpu} ({target}), CUDA {cuda}; torch {torch}, transformers {transformers};".format(
            **machine
        ),
        f"networks in {settings.dtype} at batch 1; {counted(settings.rounds, 'round')}\n",
    )
    print(report.speed_table(rows), report.NOTES, sep="\n\n", end="\n\n")
    print(*report.summary_lines(rows, settings.dtype), sep="\n")
    return int(any(row.failures for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
