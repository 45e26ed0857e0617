"""The .kw file: a header, a JSON manifest, object code, then page-aligned weights."""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kernweave.contract.formula_json import manifest_text, parse_manifest
from kernweave.support.errors import ArtifactError

MAGIC = b"\x89KWEAVE\n"
FORMAT_VERSION = 2
# Magic, version, CRC-32 of all that follows the header, manifest length, file length.
_HEADER = struct.Struct("<8sIIQQ")
_PAGE = 1 << 12


def is_artifact(first_bytes: bytes) -> bool:
    return first_bytes.startswith(MAGIC)


def _weights_start(code_end: int) -> int:
    return -(-code_end // _PAGE) * _PAGE


def write_artifact(
    file: BinaryIO,
    manifest: dict[str, Any],
    objects: Sequence[bytes],
    weights: Iterable[tuple[int, np.ndarray]],
) -> None:
    """Writes an artifact. `weights` yields each array with its offset, in rising order."""
    text = manifest_text({**manifest, "objects": [len(code) for code in objects]}).encode()
    checksum = 0

    def put(data: Any) -> None:
        nonlocal checksum
        checksum = zlib.crc32(data, checksum)
        file.write(data)

    file.write(bytes(_HEADER.size))
    for part in (text, *objects):
        put(part)
    start = _weights_start(file.tell())
    put(bytes(start - file.tell()))
    for offset, array in weights:
        put(bytes(start + offset - file.tell()))
        put(array.reshape(-1).view(np.uint8))
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, checksum, len(text), file.tell())
    file.seek(0)
    file.write(header)
    file.flush()


@dataclass(frozen=True)
class Artifact:
    """An open artifact. Its pages are mapped, so every process that loads it shares them."""

    label: str
    manifest: dict[str, Any]
    objects: list[bytes]
    mapping: mmap.mmap
    weights_start: int

    def part(self, manifest: dict[str, Any]) -> Artifact:
        """Returns a view of one segment or of one target's build, given its own manifest."""
        return replace(self, manifest=manifest)

    @property
    def is_for_gpu(self) -> bool:
        return bool(self.manifest["target"]["architecture"] == "nvptx64")

    @property
    def own_objects(self) -> list[bytes]:
        """The code objects of this part. `objects` has those of the whole file."""
        numbers = self.manifest.get("own_objects", range(len(self.objects)))
        return [self.objects[number] for number in numbers]

    @property
    def own_weights(self) -> np.ndarray:
        """The bytes of this part's weights."""
        start, end = self.manifest.get("weights", (0, None))
        return np.frombuffer(self.mapping, np.uint8)[self.weights_start :][start:end]


@contextmanager
def well_formed(label: str) -> Iterator[None]:
    """Reports a failure to make sense of a manifest as an `ArtifactError`.

    A checksum shows that a file is whole, but not that Kernweave wrote it.
    """
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ArtifactError(f"{label}: its manifest is malformed: {error!r}") from None


class Header(NamedTuple):
    checksum: int
    manifest_size: int
    length: int


def _damaged(label: str) -> ArtifactError:
    return ArtifactError(f"{label}: damaged: its checksum or header does not match")


def read_header(file: BinaryIO, label: str) -> Header:
    """Reads and checks the header, and leaves the file's position at the manifest."""
    file.seek(0)  # which also flushes what was just written
    header, size = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
    if not is_artifact(header):
        raise ArtifactError(f"{label}: not a Kernweave artifact; `kernweave compile` makes one")
    _, version, checksum, manifest_size, length = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"{label}: format version {version} is newer than this release's {FORMAT_VERSION}; "
            "upgrade Kernweave"
        )
    if size != length:
        raise ArtifactError(f"{label}: truncated or damaged: it has {size} of {length} bytes")
    if version < 1 or manifest_size > size:
        raise _damaged(label)
    return Header(checksum, manifest_size, length)


def map_artifact(file: BinaryIO, label: str) -> Artifact:
    """Maps an artifact without verifying its checksum.

    The file must be known to be whole, and nobody may write to it afterwards.
    """
    header = read_header(file, label)
    with well_formed(label):
        manifest = parse_manifest(file.read(header.manifest_size))
        lengths = manifest["objects"]
        if min(lengths, default=1) < 1 or file.tell() + sum(lengths) > header.length:
            raise ValueError("the objects do not fit the file")
        objects = [file.read(count) for count in lengths]
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Artifact(label, manifest, objects, mapping, _weights_start(file.tell()))


def read_artifact(file: BinaryIO, label: str) -> Artifact:
    """Checks and maps a file that Kernweave owns. A user's file goes through `open_artifact`."""
    header = read_header(file, label)
    # The checksum reads the file rather than the mapping, so that weights which no call touches
    # never count as this process's memory.
    checksum, piece = 0, memoryview(bytearray(1 << 18))
    while count := file.readinto(piece):  # type: ignore[attr-defined]
        checksum = zlib.crc32(piece[:count], checksum)
    if checksum != header.checksum:
        raise _damaged(label)
    return map_artifact(file, label)
