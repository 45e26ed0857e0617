"""AMD's graph of the SDXL UNet against diffusers in float32. It needs 24 GB of memory."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import platformdirs

from benchmarks import SHARED
from benchmarks.arguments import positive
from kernweave.frontends.dynamic_dispatch.metadata import read_metadata
from kernweave.frontends.sources import locate
from kernweave.reports.display import duration, table
from kernweave.support.difference import cosine
from kernweave.support.errors import KernweaveError
from kernweave.timing.race import Entrant, race

ROOT = Path(__file__).resolve().parents[1]
GRAPH = SHARED / "samples" / "sdxl_unet_meta.json"
PEER, DECLARED = "diffusers", "declared"
HEADS = ["mode", "step", "diffusers", "of its time", "spread", "peak GB", "its peak GB"]
HEADS += ["error", "cosine", "compile", "compile GB", "file GB"]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sdxl", description=__doc__)
    add = parser.add_argument
    add("--graph", type=Path, default=GRAPH, metavar="FILE", help="the UNet at a 64x64 latent")
    add("--modes", default=f"f32,{DECLARED},bfp16", help=f"precisions, or {DECLARED}")
    add("--threads", type=positive, default=2, help="for both engines (default: 2)")
    add("--rounds", type=positive, default=5, help="alternating rounds a mode (default: 5)")
    return parser.parse_args()


def _checkpoint() -> Path:
    folder = Path(platformdirs.user_cache_dir("kernweave-benchmarks"), "sdxl-unet")
    command = [sys.executable, "-m", "benchmarks.sdxl_peer", str(folder)]
    if not (folder / "inputs.npz").exists() and subprocess.run(command, cwd=ROOT).returncode:
        raise KernweaveError("cannot make the UNet's checkpoint")
    return folder


def _compile(graph: Path, weights: Path, mode: str, artifact: Path) -> tuple[float, int]:
    """The command's seconds and peak bytes."""
    command = [sys.executable, "-m", "kernweave", "compile", str(graph), f"--weights={weights}"]
    command += [f"--output={artifact}", *[f"--precision={mode}"] * (mode != DECLARED)]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise KernweaveError(f"compiling in the mode {mode} failed")
    return time.perf_counter() - start, usage.ru_maxrss << 10


def _measure(mode: str, arguments: argparse.Namespace, weights: Path, folder: Path) -> list[str]:
    if not (metadata := read_metadata(locate(arguments.graph))):
        raise KernweaveError(f"{arguments.graph} is not a DynamicDispatch graph")
    names = [x.name for x in metadata.choose(None).packed_in("in")]
    with np.load(weights / "inputs.npz") as arrays:
        feeds = dict(zip(names, arrays.values(), strict=True))
    artifact, threads = folder / "unet.kw", arguments.threads
    seconds, peak = _compile(arguments.graph, weights, mode, artifact)
    peer = Entrant(
        "benchmarks.sdxl_peer:engine", weights, threads, environment={"PYTHONPATH": str(ROOT)}
    )
    results = race(
        {mode: Entrant("kernweave", artifact, threads), PEER: peer}, feeds, arguments.rounds
    )
    ours, theirs = results[mode], results[PEER]
    share = theirs.speed_over(ours)
    return [
        mode,
        duration(ours.seconds.median),
        duration(theirs.seconds.median),
        f"{share.median:.2f}x",
        f"{share.spread:.0%}",
        f"{ours.peak_bytes / 1e9:.2f}",
        f"{theirs.peak_bytes / 1e9:.2f}",
        f"{ours.error_against(theirs):.1e}",
        f"{cosine(ours.outputs[0], theirs.outputs[0]):.5f}",
        duration(seconds),
        f"{peak / 1e9:.2f}",
        f"{artifact.stat().st_size / 1e9:.2f}",
    ]


def main() -> None:
    arguments, lines = _parse(), []
    locate(arguments.graph).read(1)  # a missing file is reported before any slow work
    weights = _checkpoint()
    for mode in arguments.modes.split(","):
        with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
            lines.append(_measure(mode, arguments, weights, Path(folder)))
        print(*lines[-1], sep="  ", file=sys.stderr)
    print(table([HEADS, *lines], "<" + ">" * (len(HEADS) - 1)))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks: {error}")
