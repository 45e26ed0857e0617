"""`python -m fuzz READER`."""

from __future__ import annotations

import argparse
import faulthandler
import os
import resource
import subprocess
import sys
from pathlib import Path

_MEMORY = 3 << 30  # bytes; a reader that wants more gets a MemoryError


def main() -> int:
    # Set before the libraries load: no file may lead to a download, and children are forked.
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    os.environ["RUST_BACKTRACE"] = "0"
    from fuzz.campaign import Campaign
    from fuzz.compiling import Models
    from fuzz.guided import run_guided
    from fuzz.readers import READERS, written

    parser = argparse.ArgumentParser("python -m fuzz", description="Fuzz a reader with atheris.")
    parser.add_argument("reader", choices=["all", *READERS])
    parser.add_argument("--runs", type=int, default=10_000, help="how many mutated files")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--native", type=float, default=0.1, help="the share of accepted models to compile and run"
    )
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="for findings")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="read one file, and stop")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be positive")
    if options.reader == "all":
        shared = [f"--{x}={getattr(options, x)}" for x in ("runs", "seed", "native", "folder")]
        commands = ([sys.executable, "-m", "fuzz", name, *shared] for name in READERS)
        return int(any([subprocess.call(command) for command in commands]))  # noqa: C419 (run all)
    os.environ["KERNWEAVE_CACHE_DIR"] = str(options.folder / "cache")
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    faulthandler.enable()
    reader, folder = READERS[options.reader], options.folder / options.reader
    if options.replay:
        reader.read(options.replay, Models(1))
        return 0
    print(options.reader, flush=True)
    campaign, seeds = Campaign(reader, folder, options.native), reader.seeds()
    for files in seeds:  # they must be valid, and they load the modules that are to be watched
        reader.read(written(files, folder / "current"), Models())
    groups = [group for group in (seeds, reader.more_seeds()) if group]
    run_guided(campaign, groups, reader.watched, options.runs, options.seed)
    return 0


if __name__ == "__main__":
    sys.exit(main())
