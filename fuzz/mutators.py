"""A mutator for each kind of file. Each repairs the lengths and checksums around its change."""

from __future__ import annotations

import contextlib
import io
import json
import re
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import PurePath
from random import Random
from typing import TypeAlias

import numpy as np
import safetensors.numpy

from fuzz.gguf_mutator import mutate_gguf
from fuzz.json_mutator import mutate_json
from fuzz.onnx_mutator import mutate_onnx
from fuzz.values import other_bytes, other_float, other_integer, other_text
from kernweave.frontends.akg.importer import CONVERTERS
from kernweave.generation.snapshot_file import checksum_of

Files: TypeAlias = dict[str, bytes]  # by name; the one to open comes first

_TOKEN = re.compile(r'"[^"\n]*"|-?\d+(?:\.\d+)?|\w+|\n.*')
_TYPES = "bool int8 uint8 int32 int64 uint64 float16 float32 float64 complex64 bfloat16 bfp16ebs8"
_WORDS = [*_TYPES.split(), "F16", "BF16", "I64", "F8_E4M3", "FRACTAL_NZ", *CONVERTERS]
_ARTIFACT_HEADER, _PAGE = struct.Struct("<8sIIQQ"), 4096


def _json(rng: Random, data: bytes) -> bytes:
    return mutate_json(rng, data, _WORDS)


def _text(rng: Random, data: bytes) -> bytes:
    """Another number, word or line in place of one."""
    text = data.decode("latin-1")
    pattern = rng.choice([_TOKEN, re.compile(r"\d+"), re.compile(r'"[^"\n]*"|\w+')])
    tokens = list(pattern.finditer(text))
    old = (found := rng.choice(tokens))[0]
    if re.fullmatch(r"-?[\d.]+", old):
        new = str(other_float(rng) if rng.random() < 0.2 else other_integer(rng, int(float(old))))
    elif old.startswith('"'):
        new = json.dumps(other_text(rng, old[1:-1], [x[0].strip('"') for x in tokens]))
    else:
        new = rng.choice(["", old * 2, rng.choice(tokens)[0], "[]", "{}", "true", "1979-05-27"])
    return (text[: found.start()] + new + text[found.end() :]).encode("latin-1")


def _npy(rng: Random, data: bytes) -> bytes:
    end = 10 + int.from_bytes(data[8:10], "little")
    header = _text(rng, data[10:end])
    if rng.random() < 0.3:
        descr = rng.choice(["'|O'", "'|V0'", "'<U0'", "'>f4'", "'<M8[s]'", "[('a', '<f4', 9)]"])
        header = re.sub(rb"'[<|]\w+'", descr.encode(), data[10:end])
    return data[:8] + len(header).to_bytes(2, "little") + header + data[end:]


def _safetensors(rng: Random, data: bytes) -> bytes:
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.4:
        header = _json(rng, data[8:end])
        return len(header).to_bytes(8, "little") + header + data[end:]
    arrays, facts = safetensors.numpy.load(data), json.loads(data[8:end]).get("__metadata__", {})
    array = arrays.pop(name := rng.choice(sorted(arrays)))
    shape = [rng.choice([n, n, 0, 1, n + 1]) for n in array.shape]
    value = other_integer(rng, 0) if array.dtype.kind == "i" else other_float(rng)
    changes = [
        {},
        {other_text(rng, name, sorted(arrays)): array},
        {name: array.astype(rng.choice(["f2", "f8", "i8", "u1", "bool"]))},
        {name: np.resize(array, rng.choice([shape, shape, shape[1:], [1, *shape]]))},
        {name: np.full(array.shape, value).astype(array.dtype)},
    ]
    arrays |= rng.choice(changes)
    facts |= {"checksum": checksum_of(arrays)} if "checksum" in facts else {}
    return bytes(safetensors.numpy.save(arrays, facts))


def zipped(members: Files, method: int = zipfile.ZIP_STORED) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def unzipped(data: bytes) -> Files:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _zip(rng: Random, data: bytes) -> bytes:
    members = unzipped(data)
    if rng.random() < 0.05:
        name = rng.choice(list(members))
        members[other_text(rng, name, [])] = members.pop(name)
    else:
        members = mutated(rng, members)
    return zipped(members, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))


def _artifact(rng: Random, data: bytes) -> bytes:
    """The header or the manifest changes. The object code is trusted, so it stays as it is."""
    magic, version, checksum, length, _ = _ARTIFACT_HEADER.unpack_from(data)
    if checksum != zlib.crc32(data[_ARTIFACT_HEADER.size :]):
        raise ValueError("a new checksum would vouch for damaged code")
    text = data[_ARTIFACT_HEADER.size :][:length]
    objects, start = json.loads(text)["objects"], _ARTIFACT_HEADER.size + length
    end = start + sum(objects)
    manifest = json.loads(_json(rng, text))
    # These say where the code is and which parts go together: a change would link other bytes.
    for new, old in zip(
        [manifest, *manifest.get("segments", [])],
        [original := json.loads(text), *original.get("segments", [])],
        strict=True,
    ):
        new |= {key: old[key] for key in ("objects", "pool_objects", "own_objects") if key in old}
    text = json.dumps(manifest).encode()
    body = text + data[start:end]
    body += bytes(-(_ARTIFACT_HEADER.size + len(body)) % _PAGE) + data[end + -end % _PAGE :]
    fields = [version, zlib.crc32(body), len(text), _ARTIFACT_HEADER.size + len(body)]
    if rng.random() < 0.05:
        place = rng.randrange(4)
        fields[place] = other_integer(rng, fields[place]) % 2 ** (32 if place < 2 else 64)
    return _ARTIFACT_HEADER.pack(magic, *fields) + body


_BY_SUFFIX: dict[str, Callable[[Random, bytes], bytes]] = {
    ".onnx": mutate_onnx,
    ".gguf": mutate_gguf,
    ".json": _json,
    ".npy": _npy,
    ".kw": _artifact,
    **dict.fromkeys((".toml", ".txt", ".jinja"), _text),
    **dict.fromkeys((".safetensors", ".kws"), _safetensors),
    **dict.fromkeys((".npz", ".pt2"), _zip),
}


def mutated(rng: Random, files: Files) -> Files:
    """With one file changed: mostly in its structure, and otherwise in its bytes."""
    weights = [
        (12 if number == 0 else 4) if PurePath(name).suffix in _BY_SUFFIX else 1
        for number, name in enumerate(files)
    ]
    (name,) = rng.choices(list(files), weights)
    old = new = files[name]
    while new == old:
        mutator = _BY_SUFFIX.get(PurePath(name).suffix) if rng.random() < 0.85 else None
        new = other_bytes(rng, old)
        # A file that an earlier mutation broke has no structure left to follow.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            new = mutator(rng, old) if mutator else new
    return files | {name: new}
