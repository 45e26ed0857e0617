"""Random graphs, compiled, against ONNX Runtime and onnx.reference.

python -m tests.end_to_end.differential --count 10000 --processes 2 --log verdicts.jsonl

"Wide" graphs cover most of the standard's operators. "Dynamic" graphs have nested control flow,
sequences, optionals, and sizes and ranks from data. A refusal or a compile at a call is a failure.
"""

import argparse
import gc
import json
import multiprocessing
import os
import tempfile
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from tests.end_to_end import dynamic_comparison, wide_comparison
from tests.helpers.object_code import share_object_code
from tests.helpers.verdicts import FAILED, Verdict
from tests.helpers.wide_graphs import SEEDS_PER_OPSET

COMPARISONS = {"wide": wide_comparison.compare, "dynamic": dynamic_comparison.compare}
WIDE_EVERY = 3  # batches
BATCHES_PER_WORKER = 40  # A process grows with each compile.
PATIENCE_SECONDS = 120


def batches(seeds):
    """Neighbouring seeds, which have one generator. Wide graphs also share a compile."""
    groups = {}
    for seed in seeds:
        groups.setdefault(seed // SEEDS_PER_OPSET, []).append(seed)
    return list(groups.values())


def _serve(pipe, folder, only):
    share_object_code(folder)
    gc.freeze()  # The imports' objects stay for good, and walking them would slow each collection.
    gc.set_threshold(20_000)
    with suppress(EOFError):
        while batch := pipe.recv():
            is_wide = batch[0] // SEEDS_PER_OPSET % WIDE_EVERY == 0
            compare = COMPARISONS[only or ("wide" if is_wide else "dynamic")]
            with tempfile.TemporaryDirectory(dir=folder) as os.environ["KERNWEAVE_CACHE_DIR"]:
                pipe.send(compare(batch))


def compare_in_workers(seeds, processes, folder, only=None):
    """Yields verdicts. A batch that kills or hangs its worker is tried again seed by seed."""
    waiting, busy, idle, served = batches(seeds)[::-1], {}, [], Counter()
    context = multiprocessing.get_context("spawn")
    while waiting or busy:
        while waiting and len(busy) < processes:
            if not idle:
                pipe, far_end = context.Pipe()
                worker = context.Process(target=_serve, args=[far_end, folder, only], daemon=True)
                idle.append((pipe, worker))
                worker.start()
                far_end.close()
            pipe, worker = idle.pop()
            pipe.send(waiting[-1])
            busy[pipe] = worker, waiting.pop()
        ready = wait(busy, PATIENCE_SECONDS)
        for pipe in ready or list(busy):
            worker, batch = busy.pop(pipe)
            if not ready:
                worker.kill()
            try:
                yield from pipe.recv()
                served[worker.pid] += 1
                if served[worker.pid] % BATCHES_PER_WORKER:
                    idle.append((pipe, worker))
                else:
                    pipe.close()
            except (EOFError, ConnectionError):
                worker.join()
                if len(batch) > 1:
                    waiting += [[seed] for seed in batch]
                else:
                    yield Verdict(batch[0], FAILED, f"the worker ended with {worker.exitcode}")


def _passed_before(log):
    lines = log.read_text().splitlines() if log.exists() else []
    verdicts = (Verdict(*json.loads(line)) for line in lines)
    return {x.seed: x for x in verdicts if x.outcome != FAILED}


def _report(verdicts):
    for outcome, count in Counter(x.outcome for x in verdicts).most_common():
        print(f"{count:6} {outcome}")
    print(f"{len(verdicts):6} in all\n\nDynamic graphs that passed, and in whose calls there was:")
    for feature, count in Counter(y for x in verdicts for y in x.features).most_common():
        print(f"{count:6} {feature}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", help="these, instead of a range")
    parser.add_argument("--only", choices=COMPARISONS, help="one generator for all seeds")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument(
        "--log",
        type=Path,
        default=Path(os.devnull),
        help="a file of verdicts. The same command then resumes, and tries the failures again",
    )
    options = parser.parse_args(arguments)
    seeds = options.seeds or range(options.first, options.first + options.count)
    passed = _passed_before(options.log)
    verdicts, left = (
        [passed[x] for x in seeds if x in passed],
        [x for x in seeds if x not in passed],
    )
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder, options.log.open("a") as log:
        try:
            for verdict in compare_in_workers(left, options.processes, Path(folder), options.only):
                verdicts.append(verdict)
                print(json.dumps(verdict), file=log, flush=True)
                if verdict.detail or len(verdicts) % 500 == 0:
                    print(f"[{len(verdicts)}] seed", *verdict[:3], flush=True)
        finally:
            _report(verdicts)
    return int(any(x.outcome == FAILED for x in verdicts))


if __name__ == "__main__":
    raise SystemExit(main())
