"""Puts Kernweave in ONNX Runtime's place, in this process and in those that it starts.

The folder `search_path/` holds a package named `onnxruntime`, and its metadata. To replace ONNX
Runtime is to put that folder first on Python's search path, so a process that never imports it pays
nothing.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping
from types import ModuleType

from kernweave.onnxruntime_api import installed

# Tells a Python that lacks Kernweave which Python has it, and in which folders.
_HOME_VARIABLE = "KERNWEAVE_HOME_PATH"


def _python_path(environment: Mapping[str, str]) -> list[str]:
    given = environment.get("PYTHONPATH")
    return installed.without_stand_in(given.split(os.pathsep)) if given else []


def replacing_variables() -> dict[str, str]:
    """Returns the environment variables with which a process gets Kernweave as `onnxruntime`."""
    packages = [x for x in sys.path if os.path.basename(x) in ("site-packages", "dist-packages")]
    own = os.path.normpath(os.path.join(installed.STAND_IN, *[os.pardir] * 3))
    home = [str(sys.implementation.cache_tag), own, *packages]
    return {
        "PYTHONPATH": os.pathsep.join([installed.STAND_IN, *_python_path(os.environ)]),
        _HOME_VARIABLE: os.pathsep.join(home),
    }


def restoring_variables() -> dict[str, str]:
    """Returns the environment variables with which a process gets the real ONNX Runtime."""
    return {"PYTHONPATH": os.pathsep.join(_python_path(os.environ))}


def _is_onnxruntimes(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] == "onnxruntime"


def _displace_imported() -> None:
    """Takes the real package out of `sys.modules`, and warns of the modules that still hold it."""
    for name in list(filter(_is_onnxruntimes, sys.modules)):
        installed.displaced[name] = sys.modules.pop(name)
    real = {id(x) for x in installed.displaced.values()}
    real.add(id(getattr(installed.imported(), "InferenceSession", real)))
    holders = {
        name.partition(".")[0]
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType and not real.isdisjoint(map(id, list(vars(module).values())))
    }
    warnings.warn(
        "onnxruntime was imported before kernweave.replace_onnxruntime(). Later imports get "
        f"Kernweave, but {', '.join(sorted(holders)) or 'earlier ones'} will go on using ONNX "
        "Runtime; make the call first, or use `kernweave exec`",
        RuntimeWarning,
        stacklevel=3,
    )


def replace_onnxruntime() -> None:
    """Make `import onnxruntime` give Kernweave, in this process and in those that it starts.

    ONNX Runtime need not be installed. Call this before anything imports it. Modules that have
    imported it already keep the real one, and a `RuntimeWarning` names them. A second call changes
    nothing.
    """
    sys.path[:] = [installed.STAND_IN, *installed.without_stand_in(sys.path)]
    os.environ.update(replacing_variables())
    if "onnxruntime" in sys.modules and sys.modules["onnxruntime"] is None:  # A barred import.
        del sys.modules["onnxruntime"]
    if "onnxruntime" in sys.modules and sys.modules["onnxruntime"] is installed.imported():
        _displace_imported()
    if resources := sys.modules.get("pkg_resources"):  # It lists the packages only once.
        for package in resources.find_distributions(installed.STAND_IN):
            resources.working_set.add(package, insert=False, replace=True)
