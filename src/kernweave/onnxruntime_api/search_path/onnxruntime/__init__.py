"""Kernweave under the name `onnxruntime`.

Python finds this package only once `kernweave exec` or `kernweave.replace_onnxruntime` has put its
folder on the search path. The Python that runs it may be one in which Kernweave is not installed.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _import_kernweave() -> None:
    """Imports Kernweave, from the environment that started the command if this one lacks it."""
    if find_spec("kernweave"):
        return
    tag, *folders = os.environ.get("KERNWEAVE_HOME_PATH", "").split(os.pathsep)
    before, reason = sys.path.copy(), f"Kernweave's own Python is {tag or 'unknown'}"
    if tag == sys.implementation.cache_tag:
        sys.path += [x for x in folders if x not in sys.path]  # The program's own packages win.
        try:
            if int(import_module("numpy").__version__.partition(".")[0]) < 2:
                raise ImportError("Kernweave needs NumPy 2")
            import_module("kernweave.session")
            return
        except Exception as error:  # Packages that do not go together fail in any way.
            sys.path[:], reason = before, str(error)
    message = (
        f"{sys.executable} cannot use Kernweave as onnxruntime ({reason}); "
        "install Kernweave in that environment"
    )
    print(f"kernweave: {message}", file=sys.stderr)  # Many programs hide an ImportError.
    raise ImportError(message, name=__name__)


_import_kernweave()

from kernweave.onnxruntime_api import installed, names  # noqa: E402

__path__ += installed.folders()  # for its tools, such as `onnxruntime.quantization`
__all__ = [name for name in names.PUBLIC if not name.startswith("_")]
__getattr__, __dir__ = names.lazy_module(__name__, names.PUBLIC)
import_module(f"{__name__}.capi")
