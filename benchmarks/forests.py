"""Races forests of 500 trees against ONNX Runtime, both through `InferenceSession.run`."""

from __future__ import annotations

import argparse
import importlib
import itertools
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from benchmarks.arguments import positive
from kernweave.reports.display import duration, table
from kernweave.timing.engine_process import Call, Feeds, Opener
from kernweave.timing.race import Entrant, Result, race

TREES, FEATURES, SAMPLES = 500, 28, 10_000
LIBRARIES = ("lightgbm", "xgboost", "sklearn")
TASKS = {"regressor": 0, "binary": 2, "multiclass": 3}  # the number of classes
_POOL = 8000  # rows that the calls cycle through, so that no branch predictor learns them
_TOLERANCE = 1e-4
_ENGINES = ("kernweave", "onnxruntime")


def _samples(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns rows and a noisy function of them, in which the features interact."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, FEATURES), np.float32)
    y = x @ (1 / np.arange(1, FEATURES + 1)) + np.sin(2 * x[:, 3]) + x[:, 5] * x[:, 6]
    return x, y + 0.3 * rng.standard_normal(count)


def _trained(library: str, classes: int) -> bytes:
    """Trains a forest with the library's default settings, and converts it in the usual way."""
    import lightgbm
    import onnxmltools
    import skl2onnx
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn import ensemble

    x, y = _samples(SAMPLES, seed=0)
    if classes:
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
    task = "Classifier" if classes else "Regressor"
    settings = {"n_estimators": TREES, "random_state": 0}
    inputs = [("x", FloatTensorType([None, FEATURES]))]
    if library == "lightgbm":
        forest = getattr(lightgbm, f"LGBM{task}")(**settings, verbose=-1).fit(x, y)
        model = onnxmltools.convert_lightgbm(forest, initial_types=inputs)
    elif library == "xgboost":
        forest = getattr(xgboost, f"XGB{task}")(**settings).fit(x, y)
        model = onnxmltools.convert_xgboost(forest, initial_types=inputs)
    else:
        forest = getattr(ensemble, f"RandomForest{task}")(**settings, n_jobs=-1).fit(x, y)
        inputs = [("x", skl2onnx.common.data_types.FloatTensorType([None, FEATURES]))]
        model = skl2onnx.convert_sklearn(forest, initial_types=inputs)
    for axis in (d for port in model.graph.output for d in port.type.tensor_type.shape.dim[:1]):
        axis.Clear()  # onnxmltools declares one label, and ONNX Runtime would warn at each call.
    return bytes(model.SerializeToString())


def model_path(library: str, task: str) -> Path:
    folder = platformdirs.user_cache_path("kernweave-benchmarks", ensure_exists=True)
    path = folder / f"forest-{library}-{task}-{TREES}x{SAMPLES}.onnx"
    if not path.exists():
        print(f"training {path.name}", file=sys.stderr)
        content = _trained(library, TASKS[task])
        path.write_bytes(content)
    return path


def _as_arrays(outputs: list[Any]) -> list[np.ndarray]:
    return [
        np.array([list(row.values()) for row in x]) if isinstance(x, list) else x for x in outputs
    ]


def _engine(name: str, job: dict[str, Any], feeds: Feeds) -> tuple[str, Opener]:
    """An engine for `race`. Its first call covers all the batches, and later ones take turns."""
    module, batches = importlib.import_module(name), [{"x": x} for x in feeds["batches"]]

    def open_model() -> Call:
        options = module.SessionOptions()
        options.intra_op_num_threads = job["threads"]
        run, turns = module.InferenceSession(job["model"], options).run, itertools.cycle(batches)
        is_first = True

        def call() -> Any:
            nonlocal is_first
            if not is_first:
                return run(None, next(turns))
            is_first, results = False, [_as_arrays(run(None, batch)) for batch in batches]
            return list(map(np.concatenate, zip(*results, strict=True)))

        return call

    return getattr(module, "__version__", ""), open_model


kernweave_engine, onnxruntime_engine = (partial(_engine, name) for name in _ENGINES)


def _agrees(ours: Result, theirs: Result) -> bool:
    """The scores are close, and the labels are equal except where rounding decides a tie."""
    *labels, (got, want) = zip(ours.outputs, theirs.outputs, strict=True)
    if got.shape != want.shape or not np.abs(got - want).max() <= _TOLERANCE * np.abs(want).max():
        return False
    if not labels:
        return True
    second, best = np.sort(want)[:, -2:].T
    return bool(((labels[0][0] == labels[0][1]) | (best - second < _TOLERANCE)).all())


def _row(path: Path, rows: int, args: argparse.Namespace) -> tuple[list[str], bool]:
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "ORT_DISABLE_TELEMETRY": "1"}
    entrants = {
        x: Entrant(f"benchmarks.forests:{x}_engine", path, args.threads, environment=environment)
        for x in _ENGINES
    }
    count = 1 if args.repeat else max(_POOL // rows, 1)
    batches = _samples(count * rows, seed=1)[0].reshape(count, rows, FEATURES)
    ours, theirs = race(entrants, {"batches": batches}, args.rounds).values()
    ratio, agrees = ours.speed_over(theirs), _agrees(ours, theirs)
    times = [duration(x.seconds.median) for x in (ours, theirs)]
    opening = " / ".join(duration(x.load_seconds) for x in (ours, theirs))
    speed = f"{ratio.median:.2f}x ±{ratio.spread / 2:.0%}"
    return [f"{rows:,}", *times, speed, opening, "yes" if agrees else "NO"], agrees


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forests", description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rows", nargs="+", type=positive, default=[1000, 1])
    parser.add_argument("--threads", type=positive, default=2, help="(default: 2)")
    parser.add_argument("--rounds", type=positive, default=9, help="(default: 9)")
    parser.add_argument("--repeat", action="store_true", help="give every call the same rows")
    args = parser.parse_args()
    lines = [["forest", "rows", "Kernweave", "ONNX Runtime", "speed", "opening", "agree"]]
    verdicts = []
    for library, task, rows in itertools.product(args.libraries, args.tasks, args.rows):
        cells, agrees = _row(model_path(library, task), rows, args)
        lines.append([f"{library} {task}", *cells])
        verdicts.append(agrees)
    print(table(lines, "<>>>>>>"))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
