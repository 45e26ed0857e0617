"""Writes the thread pool's object files, which the runtime links: `python -m scripts.pool_objects`.

They come with the package because loading an artifact takes about a hundredth of a second, and
compiling the pool takes over ten times as long. A test checks that they match `backend/pool/`.
"""

from __future__ import annotations

from kernweave.backend.codegen import joined_object
from kernweave.backend.pool.threads import launch, worker_routine
from kernweave.machine.target import baseline_target
from kernweave.runtime.threads import pool_object_path

ARCHITECTURES = ("x86_64", "aarch64")


def pool_object(architecture: str) -> bytes:
    functions = [launch(), worker_routine()]
    exports = {function: function.name for function in functions}
    parts = [(functions, baseline_target(architecture))]
    return joined_object(parts, exports, "pool", lambda done, total: None)


if __name__ == "__main__":
    for name in ARCHITECTURES:
        pool_object_path(name).write_bytes(pool_object(name))
