"""Hub addresses and the hub's cache, with the real client and a small hub on the loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

import numpy as np
import onnx
import pytest

import kernweave
from fuzz.gguf_mutator import gguf_bytes
from fuzz.readers import written
from fuzz.seeds.gguf_models import llama, split
from kernweave import KernweaveError
from kernweave.frontends.decoder.locating import locate_config
from kernweave.frontends.decoder.model import DecoderModel
from tests.helpers.checks import only
from tests.helpers.language_models import assert_logits, reference_logits, saved_model
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated

ONES = {"x0": np.ones(300, np.float32)}
REVISIONS = {"main": 1, "refs/pr/1": 2, "team/branch": 3, "moving": 4}  # each with its weights


def saved_apart(folder, factor):
    net = Net()
    scaled = net.Mul(net.input([300]), np.full(300, factor, np.float32))
    model = net.model(net.Add(scaled, net.input([], name=net.constant(np.float32(0)))))
    folder.mkdir(parents=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.bin")


class Hub(BaseHTTPRequestHandler):
    """A commit is one digit forty times, and its files lie in the folder of that digit."""

    def listing(self):
        """The repository `gguf` has the files of commit 5."""
        paths = (self.server.folder / "5").rglob("*.gguf")
        names = [path.relative_to(self.server.folder / "5").as_posix() for path in paths]
        content = json.dumps([{"type": "file", "path": x, "size": 1, "oid": "0"} for x in names])
        self.send_response(200)
        self.end_headers()
        return content.encode()

    def answer(self):
        if self.path.startswith("/api/models/owner/gguf/tree/"):
            return self.listing()
        self.path = re.sub(r"^/owner/gguf/resolve/\w+", "/owner/repo/resolve/5", self.path)
        found = re.fullmatch(r"(?:/datasets)?/owner/(\w+)/resolve/([^/]+)/(.+)", self.path)
        if not found or found[1] != ("data" if self.path.startswith("/datasets") else "repo"):
            self.send_error(403 if "locked" in self.path else 404)
            return b""
        revision = unquote(found[2])
        digit = str(self.server.revisions.get(revision, revision[0]))
        if revision == "moving":
            self.server.revisions[revision] = 1
        if not (path := self.server.folder / digit / found[3]).exists():
            self.send_error(404)
            return b""
        content = path.read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", digit * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def log_message(self, *arguments):
        pass


def outcomes(addresses):
    found = {}
    for address in addresses:
        try:
            found[address] = float(only(kernweave.compile(address).run(ONES)).max())
        except KernweaveError as error:
            found[address] = str(error)
    return found | {name: gguf_files_of(name) for name in GGUF_NAMES} | offline()


def gguf_files_of(name):
    try:
        return " ".join(x.path.name for x in DecoderModel(locate_config(name)).gguf.files)
    except KernweaveError as error:
        return str(error)


def offline():
    with mock.patch("huggingface_hub.list_repo_files", side_effect=OSError("no network")):
        return {"offline": gguf_files_of("owner/gguf:Q8_0")}


RIGHT = {
    "hf://owner/repo/onnx/m.onnx": 1,
    "hf://models/owner/repo/onnx/m.onnx": 1,
    "hf://datasets/owner/data/onnx/m.onnx": 1,
    "hf://owner/repo@refs/pr/1/onnx/m.onnx": 2,
    "hf://owner/repo@refs%2Fpr%2F1/onnx/m.onnx": 2,
    "hf://owner/repo@team%2Fbranch/onnx/m.onnx": 3,
    "hf://owner/repo@moving/onnx/m.onnx": 4,  # The branch moves between the model and its data.
}
PARTS = "model-00001-of-00002.gguf model-00002-of-00002.gguf"
GGUF_NAMES = {
    "hf://owner/gguf/parts/model-00002-of-00002.gguf": PARTS,
    "owner/gguf:model": PARTS,
    "owner/gguf:q8_0": "m-Q8_0.gguf",
    "hf://owner/gguf@main:Q8_0": "m-Q8_0.gguf",
    "owner/gguf:8_0": "none of its GGUF files is 8_0: m-Q8_0.gguf, parts/model-00001-of-00002.gguf",
    "owner/gguf": "name one of its GGUF files: m-Q8_0.gguf, parts/model-00001-of-00002.gguf",
}
REFUSED = {
    "hf://owner/locked/m.onnx": "403 Forbidden",
    "hf://buckets/owner/repo/m.onnx": "not from buckets",
    "hf://owner/repo@/m.onnx": "a hub address is hf://owner/repo/file",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The client reads its settings once, so it runs in a process of its own."""
    folder = tmp_path_factory.mktemp("hub")
    for factor in REVISIONS.values():
        saved_apart(folder / str(factor) / "onnx", factor)
    (folder / "5/parts").mkdir(parents=True)
    written(split(*llama(), 2), folder / "5/parts")
    for name in ("m-Q8_0.gguf", "mmproj-Q8_0.gguf"):
        (folder / "5" / name).write_bytes(gguf_bytes(*llama()))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.revisions = folder, dict(REVISIONS)
        threading.Thread(target=server.serve_forever).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "cache"), "HF_TOKEN": ""}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        try:
            return call_isolated(outcomes, [*RIGHT, *REFUSED], env=os.environ | settings)
        finally:
            server.shutdown()


def test_each_form_of_address_and_each_refusal(results):
    assert {address: results[address] for address in RIGHT} == RIGHT
    for address, message in REFUSED.items():
        assert results[address].startswith(address) and message in results[address]
        assert "connection" not in results[address]


def test_gguf_files_by_their_address_or_their_type(results):
    for name, ending in (GGUF_NAMES | {"offline": "m-Q8_0.gguf"}).items():
        assert results[name].rpartition("hf://owner/gguf: ")[2] == ending


def into_a_cache(folder, cache):
    """Moves a folder's files to the blobs that a cache's repositories share. Returns the links."""
    repository = cache / "models--owner--repo"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "blobs").mkdir()
    for number, path in enumerate(folder.iterdir()):
        name = f"{number:02}" * 32
        (cache / "blobs" / name[:2]).mkdir(parents=True)
        path.rename(cache / "blobs" / name[:2] / name)
        (repository / "blobs" / name).symlink_to(f"../../blobs/{name[:2]}/{name}")
        (snapshot / path.name).symlink_to(f"../../blobs/{name}")
    return snapshot


def test_external_data_in_shared_blobs_and_an_overridden_initializer(tmp_path):
    saved_apart(tmp_path / "model", 2)
    snapshot = into_a_cache(tmp_path / "model", tmp_path / "cache")
    session = kernweave.InferenceSession(snapshot / "m.onnx")
    assert (session.run(None, ONES)[0] == 2).all()
    assert (session.run(None, ONES | {"c1": np.array(5, np.float32)})[0] == 7).all()


def test_shards_in_shared_blobs(tmp_path):
    reference = saved_model(tmp_path / "whole", "llama", num_hidden_layers=1)
    reference.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    snapshot = into_a_cache(tmp_path / "shards", tmp_path / "cache")
    index = json.loads((snapshot / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    found = kernweave.Decoder(snapshot).start().feed([1, 2, 3], logits=3)
    assert_logits(found, reference_logits(reference, [1, 2, 3]))


def test_a_link_to_anything_else_in_the_cache_is_refused(tmp_path):
    saved_apart(tmp_path / "model", 2)
    link = into_a_cache(tmp_path / "model", tmp_path / "cache") / "w.bin"
    elsewhere = link.resolve().rename(tmp_path / "cache" / "token")
    link.unlink()
    link.symlink_to(elsewhere)
    with pytest.raises(KernweaveError, match="leads outside"):
        kernweave.compile(link.with_name("m.onnx"))
