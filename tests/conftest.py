"""Settings and fixtures for every test."""

import gc
import json
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from kernweave.backend import codegen
from kernweave.cli import main
from kernweave.loopir.verify import verify_function
from kernweave.machine.target import TARGETS, missing_features
from tests.helpers.fake_driver import emulated_gpu, gpu  # noqa: F401
from tests.helpers.object_code import share_object_code
from tests.helpers.quick import pytest_addoption, pytest_configure  # noqa: F401
from tests.helpers.skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
from tests.helpers.stand_ins import pretend_micro_kernels

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or importing ONNX Runtime reports to its makers
# Each core has a worker already, so the oracles' spinning threads would only take turns with it.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each new process compiles the package again

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("repeatable")

RUNNABLE = [t.name for t in TARGETS.values() if not missing_features(t.architecture, t.features)]


def pytest_collection_finish():
    """The imports' objects stay for good, and walking them would slow every collection."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def _shared_object_code(tmp_path_factory, worker_id):
    """LLVM takes half of the time, so the workers of one run give it each text only once."""
    own = tmp_path_factory.getbasetemp()
    (folder := (own if worker_id == "master" else own.parent) / "objects").mkdir(exist_ok=True)
    share_object_code(folder)


@pytest.fixture(scope="session", autouse=True)
def _verified_loop_ir():
    """Verifies every loop-IR function that the back end is given, and equal ones only once."""
    llvm_text, seen = codegen._llvm_text, set()

    def verified(function, *rest):
        text = None
        try:
            return (text := llvm_text(function, *rest))
        finally:  # If the printer failed, the verifier says why.
            if text is None or hash(text) not in seen:
                verify_function(function)
                seen.add(hash(text))

    codegen._llvm_text = verified


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """No test reads or fills the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNWEAVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """A cache that starts empty."""
    monkeypatch.setenv("KERNWEAVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=RUNNABLE)
def target(request):
    """Each target that this machine can run, and so each vector width."""
    return request.param


@pytest.fixture(params={TARGETS[name].lanes: name for name in RUNNABLE}.values())
def width(request):
    """The oldest target of each vector width, for tests that take long to compile."""
    return request.param


@pytest.fixture(params=[None, "uint8", "int8"], ids=["no-quads", "unsigned-quads", "signed-quads"])
def integer_form(request, monkeypatch):
    """As on a processor that has no dot product of four bytes, has VNNI's, or has Arm's.

    Portable code stands in for the instruction. The disk cache does not know of this, so compile
    with `checks.compile_afresh`.
    """
    added = {None: [], "uint8": ["vpdpbusd"], "int8": ["sdot"]}[request.param]
    pretend_micro_kernels(monkeypatch, added, keep=lambda kernel: kernel.dot < 4)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. It gives the JSON report, or else all the text."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return json.loads(out) if "--json" in line else out + err

    return run
