"""A cache of LLVM's results that several processes share."""

import functools
import hashlib
import threading

from kernweave.backend import codegen


def share_object_code(folder):
    """From now on, this process compiles no text that another has compiled into the folder."""
    compile_text = codegen._object_code

    @functools.wraps(compile_text)
    def shared(text, target, effort):
        path = folder / hashlib.sha256(f"{target}{effort}{text}".encode()).hexdigest()
        if not path.exists():
            whole = path.with_suffix(f".{threading.get_native_id()}")
            whole.write_bytes(compile_text(text, target, effort))
            whole.replace(path)
        return path.read_bytes()

    codegen._object_code = shared
