"""Each reader: its seeds, and all that the commands do with a file that it accepts."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import kernweave
from fuzz.compiling import Models
from fuzz.mutators import Files
from fuzz.seeds import (
    dispatch_graphs,
    gguf_models,
    kernels,
    language_models,
    onnx_models,
    plain_files,
)
from kernweave.contract.signature import Port, checked_array
from kernweave.frontends.decoder.file import DecoderFile
from kernweave.frontends.decoder.locating import locate_config
from kernweave.frontends.decoder.model import DecoderModel
from kernweave.frontends.dynamic_dispatch.file import DispatchFile
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.generation.decoder import Decoder
from kernweave.generation.model_text import text_of
from kernweave.generation.qsa_replay import replay_traces
from kernweave.generation.qsa_trace import read_traces
from kernweave.generation.text import Text
from kernweave.ir.graph import FLOAT32, Graph
from kernweave.mesh.machine import find_mesh
from kernweave.mesh.planner import plan_mesh
from kernweave.reports.census.file import parse_census
from kernweave.reports.census.summary import changes, summarise
from kernweave.reports.display import to_json
from kernweave.reports.plan import replan_dispatch
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field
from kernweave.tuning.tables.check import check_table
from kernweave.tuning.tables.listing import list_entries
from kernweave.tuning.tables.merge import merge_tables
from kernweave.tuning.tables.table import Table
from kernweave.workload.array_files import read_inputs


@dataclass(frozen=True)
class Reader:
    seeds: Callable[[], list[Files]]
    read: Callable[[Path, Models], None]
    watched: tuple[str, ...]  # the packages and modules whose coverage guides atheris
    more_seeds: Callable[[], list[Files]] = list  # which take long to make


def written(files: Files, folder: Path) -> Path:
    """The path of the first file. Whatever else was in the folder is removed."""
    for old in folder.iterdir():
        old.unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder / next(iter(files))


def _model(path: Path, models: Models) -> None:
    models.compile(path)


def _language_model(path: Path, models: Models) -> None:
    file = open_model_file(locate(path))
    if isinstance(file, DecoderFile) and (tables := file.model.ngram_tables()):
        tables.feeds([([1], [2, 3, 4])])
    models.compile(path)


def _dispatch(path: Path, models: Models) -> None:
    if isinstance(file := open_model_file(locate(path)), DispatchFile):
        to_json(replan_dispatch(file.model.metadata))
        file.model.metadata.to_bytes()
    models.compile(path)


def _table(path: Path, models: Models) -> None:
    table = Table.read(path)
    check_table(table)
    to_json({"entries": list_entries(table)})
    merge_tables([table, Table.read(path)], "merged")[0].to_bytes()
    for key, description in _tabled().items():
        if key in table.content:
            (kernel := path.with_name("kernel.json")).write_bytes(description)
            models.compile(kernel, path)


@cache
def _tabled() -> dict[str, bytes]:
    tables = (Table.from_json(files["table.json"], "").content for files in kernels.tables())
    return dict(zip(map(min, tables), kernels.tabled_descriptions(), strict=True))


def _census(path: Path, models: Models) -> None:
    census = parse_census(locate(path).read(), str(path), 8)
    summary = summarise(census)
    to_json(summary | changes(summary, summary))
    assert parse_census(census.to_bytes(), "again", 8).lines == census.lines


@cache
def _small_graph() -> Graph:
    text = "g (float[4, 8] x, float[8, 4] w) => (float[] y) { p = MatMul(x, w) y = Tanh(p) }"
    return open_model_file(locate(onnx_models.parsed(text))).convert(None).graph


def _machine(path: Path, models: Models) -> None:
    plan_mesh(_small_graph(), find_mesh(str(path)))


def _text(path: Path, models: Models) -> None:
    _use(Text(path.parent, Field({}, "config.json", ModelError)))


def _gguf(path: Path, models: Models) -> None:
    _use(text_of(DecoderModel(locate_config(path))))
    models.compile(path)


def _use(text: Text) -> None:
    assert all(isinstance(token, int) for token in text.stop_tokens)
    for chat in (False, True):
        tokens = text.encode("ab c a", chat)
        text.stream(tokens)(tokens, True)
    text.encode([{"role": role, "content": "a<end> <b>"} for role in ("assistant", "user")], True)


@cache
def _decoder() -> Decoder:
    with tempfile.TemporaryDirectory() as folder:
        return Decoder(written(language_models.hybrid(), Path(folder)).parent, threads=1)


def _snapshots() -> list[Files]:
    files = []
    with tempfile.TemporaryDirectory() as folder:
        for length in (1, 7):
            (state := _decoder().start()).feed(list(range(length)))
            state.save(path := Path(folder, "state.kws"))
            files.append({path.name: path.read_bytes()})
    return files


def _snapshot(path: Path, models: Models) -> None:
    state = _decoder().start(path)
    # With no new token, the first is drawn from the logits that the snapshot holds.
    _decoder().generate(state.tokens or [1], max_tokens=2, state=state).read()


def _trace(path: Path, models: Models) -> None:
    traces = read_traces(locate(path))
    # The largest caches that the limits allow would take longer than a run may.
    if all(sum(action.arguments) < 5000 for trace in traces for action in trace.actions):
        replay_traces(traces, lambda stage, done, total: None)


def _arrays(path: Path, models: Models) -> None:
    for name, array in read_inputs([str(path)], ["x", "ids"]).items():
        checked_array(Port(name, FLOAT32 if name == "x" else np.dtype("i8"), ()), array)


def _torch_programs() -> list[Files]:
    from fuzz.seeds.torch_programs import programs

    return programs()


def _artifacts() -> list[Files]:
    files = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in (*onnx_models.own_models()[:5:4], kernels.descriptions()[1]):
            model = kernweave.compile(written(seed, Path(folder)), threads=1)
            model.save(path := Path(folder, "model.kw"))
            files.append({path.name: path.read_bytes()})
    return files


def _artifact(path: Path, models: Models) -> None:
    model = kernweave.load(path, threads=1)
    repr((model.inputs, model.outputs, model.updated, model.target))


_CONVERTERS = ("frontends", "lowerings")
READERS = {
    "onnx": Reader(onnx_models.own_models, _model, _CONVERTERS, onnx_models.node_tests),
    "akg": Reader(kernels.descriptions, _model, _CONVERTERS),
    "dispatch": Reader(dispatch_graphs.graphs, _dispatch, _CONVERTERS),
    "pt2": Reader(_torch_programs, _model, ("frontends.torch",)),
    "decoder": Reader(
        language_models.decoders_and_weights,
        _language_model,
        ("frontends.decoder", "frontends.checkpoint"),
    ),
    "gguf": Reader(gguf_models.models, _gguf, ("frontends.gguf", "generation")),
    "tokenizer": Reader(language_models.tokenizers_and_templates, _text, ("generation",)),
    "snapshot": Reader(_snapshots, _snapshot, ("generation",)),
    "trace": Reader(plain_files.traces, _trace, ("generation", "support.json_fields")),
    "table": Reader(kernels.tables, _table, ("tuning.tables",)),
    "census": Reader(plain_files.censuses, _census, ("reports.census", "support.json_fields")),
    "machine": Reader(plain_files.machines, _machine, ("mesh.machine", "support.json_fields")),
    "arrays": Reader(plain_files.arrays, _arrays, ("workload.array_files", "support.input_files")),
    "artifact": Reader(_artifacts, _artifact, ("contract", "runtime")),
}
