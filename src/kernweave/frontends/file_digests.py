"""Notes the digests of large files, so that a later process need not hash one that is unchanged."""

from __future__ import annotations

from kernweave.runtime.notes import read_note, write_note
from kernweave.support.pinned_file import PinnedFile


def _subject(file: PinnedFile) -> str:
    """A path has one note, which each new version replaces."""
    return f"digest of {file.path}"


def noted_digest(file: PinnedFile) -> bytes | None:
    if not file.version:
        return None
    version, _, digest = (read_note(_subject(file)) or b"").partition(b"\n")
    file.known_digest = digest if version == file.version.encode() else None
    return file.known_digest


def hash_and_note(file: PinnedFile) -> bytes:
    """Returns the digest of the very bytes."""
    digest = file.digest()
    if file.version:
        write_note(_subject(file), b"\n".join([file.version.encode(), digest]))
    return digest
