"""Takes a model as far as is affordable: always to a plan, and at times to native code."""

from __future__ import annotations

import os
import signal
import sys
import traceback
import zlib
from collections import Counter
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fuzz.seeds.onnx_models import parsed
from kernweave.backend.emit import write_programs
from kernweave.contract.symbolic import estimate
from kernweave.driver.options import CompileOptions, read_table
from kernweave.driver.pipeline import Compilation
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.model_file import ModelFile
from kernweave.frontends.sources import locate
from kernweave.plan.program import Program, SegmentedProgram
from kernweave.runtime.loading import model_of
from kernweave.runtime.model import Model
from kernweave.runtime.store import uncached
from kernweave.support.errors import KernweaveError

CHILD_SECONDS = 20
_AFFORDABLE = 1 << 28  # operations and bytes, at the sizes that the planner supposes
_RAN, _REFUSED, _FAULT = range(3)


class NativeFault(Exception):
    """The child that compiled and ran a model crashed, hung or raised the wrong exception."""


def _compilation(file: ModelFile, table: Path | None = None) -> Compilation:
    return Compilation(file, CompileOptions(threads=1, table=read_table(table)))


def _write(program: Program | SegmentedProgram, file: BinaryIO) -> None:
    write_programs([program], file)


@cache
def _warm_up() -> None:
    """What every compile starts with is then done once, not in each child."""
    model = parsed("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    (program,) = _compilation(open_model_file(locate(model))).plan_builds()
    uncached(partial(_write, program))


def _cost(program: Program | SegmentedProgram) -> int:
    parts = [program] if isinstance(program, Program) else program.segments
    work = (x.kernel.flops + x.bytes_touched for part in parts for x in part.steps)
    ports = (port for part in parts for port in (*part.signature.inputs, *part.signature.outputs))
    sizes = (np.prod([estimate(n) or 1 for n in x.shape], dtype=object) for x in ports)
    return int(sum(map(estimate, work)) + sum(sizes))


def _feeds(model: Model, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    size, feeds = int(rng.choice([0, 1, 2, 3, 4, 6])), {}
    for spec in model.inputs:
        shape = [n if isinstance(n, int) else size for n in spec.shape]
        feeds[spec.name] = np.asarray(rng.integers(-1, 4, shape)).astype(spec.dtype)
    return feeds


class Models:
    def __init__(self, native_share: float = 0) -> None:
        self._native_share, self.counts = native_share, Counter[str]()
        self._outlines: set[str] = set()

    def compile(self, path: Path, table: Path | None = None) -> None:
        compilation = _compilation(file := open_model_file(locate(path)), table)
        if file.is_language_model:  # slow to plan, and most options change no op and no shape
            if (outline := repr(compilation.convert().graph.nodes)) in self._outlines:
                return
            self._outlines.add(outline)
        (program,) = compilation.plan_builds()
        seed = zlib.crc32((table or path).read_bytes())  # so that a finding can be repeated
        if seed < self._native_share * 2**32 and _cost(program) <= _AFFORDABLE:
            self._run_in_child(compilation, program, seed)

    def _run_in_child(
        self, compilation: Compilation, program: Program | SegmentedProgram, seed: int
    ) -> None:
        _warm_up()
        if not (child := os.fork()):
            status = _FAULT
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, CHILD_SECONDS)
                model = model_of(uncached(partial(_write, program)), 1)
                if not _loops(compilation):
                    model.run(_feeds(model, seed))
                status = _RAN
            except KernweaveError:
                status = _REFUSED
            except BaseException:
                traceback.print_exc(-4)
            finally:
                sys.stderr.flush()
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (_RAN, _REFUSED):
            raise NativeFault(f"the child ended with status {status}")
        self.counts["native"] += 1


def _loops(compilation: Compilation) -> bool:
    """A valid model may loop for ever, so one that loops is compiled but not run."""
    graphs = [compilation.convert().graph]
    while graphs:
        nodes = graphs.pop().nodes
        if any(node.op == "loop" for node in nodes):
            return True
        graphs += [graph for node in nodes for graph in node.attrs.get("graphs", ())]
    return False
