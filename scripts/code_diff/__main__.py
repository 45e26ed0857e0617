"""`python -m scripts.code_diff`. CONTRIBUTING.md shows how to use it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

import typer

from scripts.code_diff.jobs import write_models

ROOT = Path(__file__).resolve().parents[2]

Only = Annotated[str, typer.Option(help="Run only the jobs that match, such as '*/large-*'.")]
MachineCode = Annotated[
    bool, typer.Option("--machine-code", help="Also run LLVM, and hash the code that it emits.")
]
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _dump_trees(trees: dict[Path, Path], scratch: Path, only: str, machine_code: bool) -> int:
    """Dumps each source tree to its folder, side by side, and returns the number of jobs."""
    jobs = {k: x for k, x in write_models(scratch / "models").items() if fnmatch(k, only)}
    if not jobs:
        raise typer.BadParameter("it matches no job", param_hint="--only")
    (listing := scratch / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, "-P", str(Path(__file__).with_name("dump.py")), str(listing)]
    processes = [
        subprocess.Popen(
            [*command, str(folder), *["--machine-code"] * machine_code],
            env=os.environ | {"PYTHONPATH": str(tree / "src")},
        )
        for tree, folder in trees.items()
    ]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        raise typer.Exit(2)
    return len(jobs)


@app.command()
def dump(folder: Path, only: Only = "*", machine_code: MachineCode = False) -> None:
    """Write the code that the working tree generates to FOLDER."""
    with tempfile.TemporaryDirectory() as scratch:
        count = _dump_trees({ROOT: folder.resolve()}, Path(scratch), only, machine_code)
    print(f"wrote the code of {count} jobs to {folder}")


@app.command()
def diff(commit: str, only: Only = "*", machine_code: MachineCode = False) -> None:
    """Show how the working tree's code differs from COMMIT's. The status is 1 if it does."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (old := scratch / "old").mkdir()
        archive = subprocess.check_output(["git", "archive", "--", commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=old, check=True)
        trees = {old: scratch / "before", ROOT: scratch / "after"}
        count = _dump_trees(trees, scratch, only, machine_code)
        compare = ["git", "--no-pager", "diff", "--no-index", "before", "after"]
        if subprocess.run(compare, cwd=scratch).returncode:
            raise typer.Exit(1)
    print(f"all {count} jobs give the same code as {commit}")


if __name__ == "__main__":
    app()
