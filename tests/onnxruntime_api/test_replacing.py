"""`kernweave exec` and `replace_onnxruntime`, in processes of their own."""

import json
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import kernweave
from kernweave.cli.execute import _reading_environment
from kernweave.onnxruntime_api import installed, replacing
from tests.helpers.processes import run_script
from tests.onnxruntime_api.engines import NEGATION, parsed

EXEC = sys.executable, "-m", "kernweave", "exec", "--"
SOURCE = str(Path(kernweave.__file__).parents[1])
PROGRAM = """
import importlib.metadata, importlib.util, json, multiprocessing, subprocess, sys

def engine():
    import onnxruntime
    return onnxruntime.get_build_info().split()[0]

if __name__ == "__main__":
    facts = {"is_lazy": "kernweave" not in sys.modules, "arguments": sys.argv[1:]}
    facts["found"] = bool(importlib.util.find_spec("onnxruntime"))
    import onnxruntime.backend
    from onnxruntime import *
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    from onnxruntime.transformers.io_binding_helper import TypeHelper
    facts["found"] &= bool(importlib.util.find_spec("onnxruntime"))
    facts["found"] &= importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    session = InferenceSession("m.onnx", providers=get_available_providers())
    facts["session"] = [type(session).__module__, session._model_path]
    facts["type"] = TypeHelper.get_input_type(session, "x")
    facts["result"] = onnxruntime.backend.run("m.onnx", [[1, 2]])[0].tolist()
    try:
        session.run(["z"], {})
    except InvalidArgument:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            facts["children"] = [pool.apply(engine)]
    child = [sys.executable, "-c", "import program; print(program.engine(), end='')"]
    facts["children"].append(subprocess.check_output(child, text=True))
    facts["customised"] = getattr(sys, "customised", False)
    facts["has_tools"] = bool(importlib.util.find_spec("onnxruntime.quantization"))
    print(json.dumps(facts))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(NEGATION), "m.onnx")
    return tmp_path


def executed(*command, **options):
    return subprocess.run([*EXEC, *command], capture_output=True, text=True, timeout=120, **options)


def environment_without_onnxruntime(folder):
    """A Python that has this one's packages, but for ONNX Runtime."""
    venv.create(folder / "bare", symlinks=True)
    (packages,) = folder.glob("bare/lib/*/site-packages")
    for path in Path(np.__file__).parents[1].iterdir():
        if not path.name.startswith("onnxruntime"):
            (packages / path.name).symlink_to(path)
    return str(folder / "bare/bin/python")


@pytest.mark.slow
def test_a_program_and_its_children_run_on_kernweave_without_onnx_runtime(folder):
    Path("program.py").write_text(PROGRAM)
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("import sys; sys.customised = True")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "own"), SOURCE])}
    python = environment_without_onnxruntime(folder)
    done = executed(python, "program.py", "--help", "--", "a b", env=variables)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "is_lazy": True,
        "arguments": ["--help", "--", "a b"],
        "found": True,
        "session": ["kernweave.session", "m.onnx"],
        "type": "tensor(float)",
        "result": [-1, -2],
        "children": ["Kernweave,"] * 2,
        "customised": True,
        "has_tools": False,
    }


@pytest.mark.slow
def test_onnx_runtimes_tools_still_work_where_it_is_installed():
    script = """
import json, tempfile, kernweave, numpy as np
kernweave.replace_onnxruntime()
kernweave.replace_onnxruntime()
import onnxruntime, onnxruntime.tools.symbolic_shape_infer, onnxruntime.transformers.fusion_options
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
from onnxruntime.quantization import quantize_dynamic
from tests.helpers.nets import Net
net = Net()
model = net.model(net.MatMul(net.input([1, 8]), np.eye(8, dtype="f")))
model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
with tempfile.TemporaryDirectory() as folder:
    quantize_dynamic(model, folder + "/q.onnx")
    session = onnxruntime.InferenceSession(folder + "/q.onnx")
result = session.run(None, {"x0": np.ones((1, 8), "f")})[0]
print(json.dumps([type(session) is kernweave.InferenceSession, result.round(3).tolist()]))
"""
    assert run_script(script) == [True, [[1] * 8]]


@pytest.mark.slow
def test_nothing_is_replaced_until_the_call_and_a_late_call_warns():
    script = """
import json, os, sys, warnings, kernweave, numpy as np
facts = ["onnx" in sys.modules, kernweave.InferenceSession.__module__]
import onnxruntime as real
from tests.onnxruntime_api.test_options import FIVES, X, affine
facts.append(real.InferenceSession.__module__.partition(".")[0])
with warnings.catch_warnings(record=True) as caught:
    kernweave.replace_onnxruntime()
import onnxruntime
options, value = real.SessionOptions(), real.OrtValue.ortvalue_from_numpy(FIVES)
options.add_initializer("c0", value)
for ort in (real, onnxruntime):
    session = ort.InferenceSession(affine().SerializeToString(), options)
    facts.append([type(session) is kernweave.InferenceSession, int(session.run(None, X)[0][0, 1])])
print(json.dumps([facts, str(caught[0].message)]))
"""
    facts, warning = run_script(script)
    assert facts == [False, "kernweave.session", "onnxruntime", [False, 6], [True, 6]]
    assert "but __main__, tests will go on using ONNX Runtime" in warning


@pytest.mark.parametrize("is_same_python", [True, False])
def test_an_environment_without_kernweave_borrows_it_or_is_told_why_not(folder, is_same_python):
    venv.create("empty", symlinks=True)
    variables = os.environ | replacing.replacing_variables() | {"PYTHONPATH": installed.STAND_IN}
    if not is_same_python:
        variables["KERNWEAVE_HOME_PATH"] = "cpython-39" + os.pathsep + SOURCE
    script = "import onnxruntime as o; print(o.InferenceSession('m.onnx').run(None, {'x': [1]})[0])"
    command = ["empty/bin/python", "-c", script]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if is_same_python:
        assert done.stdout == "[-1.]\n", done.stderr
    else:
        assert "cannot use Kernweave as onnxruntime (Kernweave's own Python is cpy" in done.stderr


def test_the_status_and_the_signals_are_the_programs_own():
    done = executed("sh", "-c", "cat; exit 7", input="given")
    assert (done.returncode, done.stdout) == (7, "given")
    assert executed("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_commands_that_cannot_run(cli, tmp_path):
    assert "cannot run 'no-such.py'" in cli("exec -- no-such.py", 127)
    (tmp_path / "tool").write_text("not a program")
    assert "Permission denied" in cli("exec ./tool", 126)
    (tmp_path / "tool").write_bytes(b"#!/bin/sh\r\nexit 0\r\n")
    (tmp_path / "tool").chmod(0o755)
    assert "Windows line ending" in cli("exec ./tool", 127)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("python -E x.py -E", "python x.py -E"),
        ("/a/python3.11 -W error -uIm x -I", "/a/python3.11 -W error -usPm x -I"),
        ("python -E -X Eh -EB -c I", "python -X Eh -B -c I"),
        ("python -Wignore::ImportWarning -m x -E", None),
        ("grep -E x", None),
    ],
)
def test_the_flags_that_would_hide_the_stand_in_are_rewritten(given, wanted):
    assert _reading_environment(given.split()) == (wanted and wanted.split())


def test_a_script_whose_python_ignores_the_environment_gets_kernweave(folder):
    (script := folder / "tool").write_text(
        f"#!{sys.executable} -I\nimport importlib.util as u, sys\n"
        "print(u.find_spec('onnxruntime').origin, sys.flags.optimize, sys.flags.safe_path,"
        "sys.argv[1])"
    )
    script.chmod(0o755)
    done = executed("./tool", "word", env=os.environ | {"PYTHONOPTIMIZE": "1"})
    assert done.stdout == f"{installed.STAND_IN}/onnxruntime/__init__.py 0 True word\n", done.stderr


@pytest.mark.slow
def test_a_race_under_exec_is_against_the_real_onnx_runtime(folder):
    script = """
import json, sys
from kernweave.timing import race
race.check_peers(["onnxruntime"])
with open("peer.py", "w") as file:
    print("import onnxruntime", file=file)
    print("def engine(job, feeds): return onnxruntime.get_build_info(), lambda: dict", file=file)
entrant = race.Entrant("peer:engine", "m.onnx", 1)
print(race.race({"peer": entrant}, {}, rounds=1)["peer"].version)
"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), SOURCE])}
    done = executed(sys.executable, "-c", script, env=variables)
    assert done.stdout.strip() == onnxruntime.get_build_info(), done.stderr
