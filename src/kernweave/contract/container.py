"""The .kw file: a header, a JSON manifest, object code, then page-aligned weights.

The code may reach its large weights through links, and those weights then end the file. An entry of
the cache stops before them, since they lie in files of their own, which other entries share.
"""

from __future__ import annotations

import errno
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kernweave.contract.formula_json import manifest_text, parse_manifest
from kernweave.machine.system import mapped, patch
from kernweave.support.errors import ArtifactError

MAGIC = b"\x89KWEAVE\n"
FORMAT_VERSION = 2
# Magic, version, CRC-32 of all that follows the header, manifest length, file length.
_HEADER = struct.Struct("<8sIIQQ")
_PAGE = 1 << 12
LINK = np.dtype("<i8")


def is_artifact(first_bytes: bytes) -> bool:
    return first_bytes.startswith(MAGIC)


def _next_page(offset: int) -> int:
    return -(-offset // _PAGE) * _PAGE


class Link(NamedTuple):
    """A word among the weights that says where a large weight lies, as an offset among them."""

    place: int  # the offset of the word
    offset: int  # of the weight, in a file that holds it
    size: int
    key: str  # of the weight's own file in the cache

    @property
    def stored(self) -> tuple[int, np.ndarray]:
        """The word, as `write_artifact` takes it."""
        return self.place, np.array([self.offset], LINK)


def links_after(end: int, weights: Mapping[int, tuple[str, int]]) -> list[Link]:
    """Lays weights out from `end` on. Each is given by its link's place, with its key and size."""
    links = []
    for place, (key, size) in weights.items():
        links.append(Link(place, _next_page(end), size, key))
        end = links[-1].offset + size
    return links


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
    start = _next_page(file.tell())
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
    # The links to weights that the file does not hold, and those weights once they are found.
    outside: Sequence[Link] = ()
    shared: Sequence[np.ndarray] = ()
    relinked: np.ndarray | None = None  # the file's own weights, with links that lead to `shared`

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
        if self.relinked is not None:
            return self.relinked[start:end]
        if self.outside:
            raise ArtifactError(
                f"{self.label}: an entry of the cache, which lacks its large weights; "
                "`Model.save` writes a whole artifact"
            )
        return np.frombuffer(self.mapping, np.uint8)[self.weights_start :][start:end]

    def with_shared(self, file: BinaryIO, weights: Sequence[np.ndarray]) -> Artifact:
        """Returns the artifact with the weights that lie `outside`, wherever they are in memory.

        Its own `file` is mapped again, and only the pages that hold links are copied.
        """
        pages = mapped(file, len(self.mapping), is_private=True)
        relinked = np.frombuffer(pages, np.uint8)[self.weights_start :]
        for link, weight in zip(self.outside, weights, strict=True):
            if weight.size != link.size or not 0 <= link.place <= relinked.size - LINK.itemsize:
                raise _damaged(self.label)
            offset = np.array(weight.ctypes.data - relinked.ctypes.data, LINK)
            patch(relinked.ctypes.data + link.place, offset.tobytes())
        return replace(self, shared=weights, relinked=relinked)

    def pieces(self) -> list[np.ndarray]:
        """Returns the bytes of a file that needs no other, to be laid end to end."""
        own = np.frombuffer(self.mapping, np.uint8)
        if not self.outside:
            return [own]
        body, length, checksum = [own[_HEADER.size :]], own.size, 0
        for link, weight in zip(self.outside, self.shared, strict=True):
            body += [np.zeros(self.weights_start + link.offset - length, np.uint8), weight]
            length = self.weights_start + link.offset + link.size
        for piece in body:
            checksum = zlib.crc32(piece.data, checksum)
        magic, version, _, manifest_size, _ = _HEADER.unpack_from(self.mapping)
        header = _HEADER.pack(magic, version, checksum, manifest_size, length)
        return [np.frombuffer(header, np.uint8), *body]

    def content(self) -> np.ndarray:
        """Returns the `pieces` as one array, which is a copy only if there are several."""
        pieces = self.pieces()
        return np.concatenate(pieces) if self.outside else pieces[0]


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
        start, links = _next_page(file.tell()), [Link(*x) for x in manifest.get("links", ())]
        outside = [x for x in links if start + x.offset + x.size > header.length]
    try:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise MemoryError(f"{label}: its {header.length:,} bytes cannot be mapped") from None
    return Artifact(label, manifest, objects, mapping, start, outside)


def _check(file: BinaryIO, label: str) -> Header:
    header = read_header(file, label)
    # The checksum reads the file rather than the mapping, so that weights which no call touches
    # never count as this process's memory.
    checksum, piece = 0, memoryview(bytearray(1 << 18))
    while count := file.readinto(piece):  # type: ignore[attr-defined]
        checksum = zlib.crc32(piece[:count], checksum)
    if checksum != header.checksum:
        raise _damaged(label)
    return header


def read_artifact(file: BinaryIO, label: str) -> Artifact:
    """Checks and maps a file that Kernweave owns. A user's file goes through `open_artifact`."""
    _check(file, label)
    return map_artifact(file, label)


def end_to_end(pieces: Iterable[np.ndarray], offset: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each piece with its offset, as `write_artifact` takes them."""
    for piece in pieces:
        yield offset, piece
        offset += piece.nbytes


def write_weight(file: BinaryIO, pieces: Iterable[np.ndarray]) -> None:
    """Writes one shared weight, as an artifact with no code."""
    write_artifact(file, {}, [], end_to_end(pieces))


def read_weight(file: BinaryIO, label: str, is_whole: bool = False) -> np.ndarray:
    """Maps a file that `write_weight` wrote. It is checked, unless it is known to be whole."""
    header = (read_header if is_whole else _check)(file, label)
    return np.frombuffer(mapped(file, header.length), np.uint8, offset=_PAGE)
