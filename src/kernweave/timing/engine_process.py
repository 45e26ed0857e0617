"""Runs one engine in a process of its own, and times it on request.

This file runs as a script and imports only the engine that it is asked for, so that no engine's
start-up time or memory is charged to another. Requests and replies are lines of JSON: an object
opens a model, and a number times it for that many seconds.
"""

from __future__ import annotations

import importlib.util
import json
import os
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

Feeds: TypeAlias = dict[str, Any]  # an array, a list of them, or None
Call: TypeAlias = Callable[[], Any]
# Each function in ENGINES imports its engine, and returns the engine's version and an opener. The
# opener loads the model, and returns a function that calls it. The three stages are timed apart.
Opener: TypeAlias = Callable[[], Call]


def _kernweave(job: dict[str, Any], feeds: Feeds) -> tuple[str, Opener]:
    import kernweave

    def open_model() -> Call:
        model = kernweave.load(job["model"], threads=job["threads"])
        return lambda: model.run(feeds)

    return "", open_model


def _onnxruntime(job: dict[str, Any], feeds: Feeds) -> tuple[str, Opener]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()

    def open_model() -> Call:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = job["threads"]
        options.log_severity_level = 4  # its errors also arrive as exceptions
        for name, size in job["fixed_sizes"].items():
            options.add_free_dimension_override_by_name(name, size)
        session = onnxruntime.InferenceSession(job["model"], options, ["CPUExecutionProvider"])
        return lambda: session.run(None, feeds)

    return onnxruntime.__version__, open_model


def _openvino(job: dict[str, Any], feeds: Feeds, in_float32: bool = True) -> tuple[str, Opener]:
    # Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    def open_model() -> Call:
        core, model = openvino.Core(), job["model"]
        if job["fixed_sizes"]:
            model = core.read_model(model)
            model.reshape({name: list(array.shape) for name, array in feeds.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": job["threads"],
            # Otherwise latency mode uses one thread a core, however many it is given.
            "ENABLE_HYPER_THREADING": True,
        }
        if in_float32:  # by default it takes bfloat16 wherever the processor multiplies that
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda: request.infer(feeds)

    return openvino.__version__.partition("-")[0], open_model


ENGINES: dict[str, Callable[[dict[str, Any], Feeds], tuple[str, Opener]]] = {
    "kernweave": _kernweave,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "openvino-default": partial(_openvino, in_float32=False),
}


def _peak_bytes() -> int:
    """Returns the peak memory of this process.

    system.py is loaded by its path, since importing Kernweave would add to a peer's memory.
    """
    path = Path(__file__).parents[1] / "machine" / "system.py"
    spec = importlib.util.spec_from_file_location("system", path)
    assert spec and spec.loader
    spec.loader.exec_module(system := importlib.util.module_from_spec(spec))
    return int(system.peak_bytes())


def median_seconds(call: Call, duration: float) -> float:
    """Repeats the call for `duration` seconds, at least once, and returns its median time."""
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _wait_until_idle() -> None:
    """Waits for the engine's thread pool to stop spinning, or it would slow the next engine."""
    pause = 0.02
    for _ in range(50):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return


def _loaded(path: str | list[str] | None) -> Any:
    return list(map(np.load, path)) if isinstance(path, list) else path and np.load(path)


def _tensors(outputs: Iterable[Any]) -> list[np.ndarray]:
    """Returns the outputs, with a sequence's items in its place and without those absent."""

    def plain(item: Any) -> np.ndarray:
        if isinstance(item, dict):
            return np.array([item[key] for key in sorted(item)])
        return np.asarray(item, str if item.dtype == object else None)

    lists = (value if isinstance(value, list) else [value] for value in outputs)
    return [plain(item) for items in lists for item in items if item is not None]


def _serve(job: dict[str, Any], reply: Callable[..., None]) -> Any:
    """Opens one model and times it on request. Returns the next job, if there is one."""
    feeds = {name: _loaded(path) for name, path in job["feeds"].items()}
    originals = {name: feeds[name].copy() for name in job["updated"]}
    started = time.perf_counter()
    engine = ENGINES.get(job["engine"]) or pkgutil.resolve_name(job["engine"])
    version, open_model = engine(job, feeds)
    imported = time.perf_counter()
    call = open_model()
    opened = time.perf_counter()
    outputs = call()
    called = time.perf_counter()
    outputs = outputs if isinstance(outputs, list) else outputs.values()
    np.savez(job["outputs"], *_tensors(outputs), *(feeds[name] for name in originals))
    del outputs
    _wait_until_idle()
    reply(
        version=version,
        import_seconds=imported - started,
        load_seconds=opened - imported,
        first_call_seconds=called - opened,
    )
    for line in sys.stdin:
        request = json.loads(line)
        if isinstance(request, dict):
            return request
        for duration in (request / 4, request):  # the first wakes the pool and refills the caches
            for name, array in originals.items():
                feeds[name][...] = array  # or repeated updates could drift into NaN or denormals
            seconds = median_seconds(call, duration)
        _wait_until_idle()
        reply(seconds=seconds, peak_bytes=_peak_bytes())
    return None


def main() -> None:
    # Replies get a descriptor of their own, because native libraries print to standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def reply(**fields: Any) -> None:
        print(json.dumps(fields), file=replies, flush=True)

    try:
        job = json.loads(sys.stdin.readline())
        while job:
            job = _serve(job, reply)
    except KeyboardInterrupt:
        pass  # the parent was interrupted too
    except Exception as error:  # the engines' errors share no base class
        reply(error=" ".join(str(error).split()) or type(error).__name__)


if __name__ == "__main__":
    main()
