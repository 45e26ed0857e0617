"""Exported PyTorch programs, in memory and as `.pt2` files."""

import importlib
import io
import json
import re
import tomllib
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.export import Dim
from typer.testing import CliRunner

import kernweave
from kernweave.cli.commands import make_app
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.frontends.torch.exported import Exported
from kernweave.frontends.torch.release import OLDEST
from kernweave.passes.attention import find_attention
from kernweave.support.errors import InputError, ModelError, UnsupportedError


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def saved(exported):
    file = io.BytesIO()
    torch.export.save(exported, file)
    return file.getvalue()


def edited(content, suffix, edit):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(suffix) else old.read(name))
    return result.getvalue()


@pytest.fixture(scope="module")
def layer():
    torch.manual_seed(0)
    return torch.export.export(
        torch.nn.Linear(4, 3), (torch.ones(2, 4),), dynamic_shapes=({0: Dim("n", max=9)},)
    )


def test_a_saved_encoder_takes_any_sizes_and_its_attention_is_fused():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    network = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )

    def given(*shape):
        mask = torch.ones(shape, dtype=torch.int64)
        mask[0, shape[1] // 2 + 1 :] = 0
        return {"input_ids": torch.randint(50, shape), "attention_mask": mask}

    axes = dict.fromkeys(given(2, 5), {0: Dim.AUTO, 1: Dim.AUTO})
    content = saved(torch.export.export(network.eval(), (), given(2, 5), dynamic_shapes=axes))
    file = open_model_file(locate(content))
    assert [x.op for x in find_attention(file.convert(None).graph).nodes].count("attention") == 1
    model = kernweave.compile(content)
    for shape in [(1, 1), (3, 17)]:
        feeds = given(*shape)
        found = model.run(feeds)
        for name, want in network(**feeds).items():
            np.testing.assert_allclose(found[name], want.detach(), atol=1e-5)
    with pytest.raises(InputError, match="out of range"):
        model.run(given(1, 4) | {"input_ids": [[0, -1, 0, 0]]})


def test_sizes_can_be_fixed_and_their_limits_hold(layer):
    assert kernweave.compile(layer, {"batch": 5}).inputs[0].shape == (5, 4)
    with pytest.raises(InputError, match="exported only for some sizes"):
        kernweave.compile(layer)(input=np.ones((10, 4), np.float32))
    with pytest.raises(ModelError, match="size 5 where it has 4"):
        kernweave.compile(layer, {"input": (None, 5)})


@pytest.mark.parametrize("through_a_file", [False, True])
def test_a_branch_on_a_size_is_not_taken_for_other_sizes(through_a_file):
    module = Function(lambda x: x + 1 if x.shape[0] % 3 == 1 else x - 1)
    exported = torch.export.export(module, (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},))
    model = kernweave.compile(saved(exported) if through_a_file else exported)
    assert model(x=np.ones(7, np.float32))["output"].tolist() == [2] * 7
    with pytest.raises(InputError, match="exported only for some sizes"):
        model(x=np.ones(6, np.float32))


def test_the_cache_tells_weights_and_numbers_apart():
    module = Function(lambda x: x * module.weight + module.shift)
    module.weight, module.shift = torch.nn.Parameter(torch.ones(1)), 0.0
    for weight, shift in [(1, 0.0), (2, 0.0), (2, 0.5)]:
        module.weight.data[0], module.shift = weight, shift
        model = kernweave.compile(torch.export.export(module, (torch.ones(1),)))
        assert model(x=[1.0])["output"] == weight + shift


def test_an_input_is_updated():
    model = kernweave.compile(
        torch.export.export(Function(lambda x: x[1:].mul_(2).sum()), (torch.ones(3),))
    )
    x = np.float32([1, 2, 3])
    assert model(x=x)["output"] == 10 and x.tolist() == [1, 4, 6]


def test_an_input_that_overlaps_an_updated_one_is_refused(tmp_path):
    class Step(torch.nn.Module):
        def forward(self, a, b):
            return a.add_(1) * b

    kernweave.compile(torch.export.export(Step(), (torch.ones(4), torch.ones(4)))).save(
        tmp_path / "m"
    )
    model, memory = kernweave.load(tmp_path / "m"), np.arange(8, dtype=np.float32)
    for a, b in [(memory[:4], memory[2:6]), (memory[::2], memory[:4]), (memory[:4],) * 2]:
        with pytest.raises(InputError, match="'b' shares memory with 'a'"):
            model(a=a, b=b)
    assert memory.tolist() == list(range(8))
    assert model(a=memory[::2], b=memory[1::2])["output"].tolist() == [1, 9, 25, 49]


def test_an_assertion_on_values_is_checked():
    module = Function(lambda x: torch._assert_async((x > 0).all(), "x is positive") or x.sqrt())
    model = kernweave.compile(torch.export.export(module, (torch.ones(2),)))
    assert model(x=[4.0, 9.0])["output"].tolist() == [2, 3]
    with pytest.raises(InputError, match="x is positive"):
        model(x=[4.0, -9.0])


def test_a_weight_that_changes_while_it_is_compiled_does_not_reach_the_cache(monkeypatch):
    module = torch.nn.Linear(5, 1, bias=False).requires_grad_(False)
    module.weight.fill_(3)
    exported, convert = torch.export.export(module, (torch.ones(5),)), Exported.convert
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="changed while"):
        patch.setattr(Exported, "convert", lambda *x: (module.weight.fill_(4), convert(*x))[1])
        kernweave.compile(exported)
    module.weight.fill_(3)
    assert kernweave.compile(exported)(input=[1.0] * 5)["output"] == 15


def test_all_that_is_missing_is_named_at_once():
    exported = torch.export.export(Function(lambda x: x.digamma().exp().lgamma()), (torch.ones(3),))
    with pytest.raises(UnsupportedError, match=r"(?s)aten\.digamma: .*aten\.lgamma: "):
        kernweave.compile(exported)


@pytest.mark.parametrize(
    ("version", "is_refused"), [("2.9.1+cpu", True), ("2.12.0a0", True), ("3.0.0.dev1", False)]
)
def test_an_older_pytorch_is_refused_by_name(version, is_refused, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    reason = re.escape(f"PyTorch {version} is too old: Kernweave needs 2.13")
    with pytest.raises(UnsupportedError, match=reason) if is_refused else nullcontext():
        importlib.reload(kernweave.frontends.torch)


def test_the_extra_asks_for_the_oldest_pytorch_that_is_accepted():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert "torch>={}.{}".format(*OLDEST) in project["optional-dependencies"]["torch"]


def test_no_part_of_a_file_is_unpickled(layer):
    content = saved(layer)
    kernweave.compile(edited(content, "sample_inputs/model.pt", lambda _: b"not a pickle"))
    pickled = edited(
        content, "weights_config.json", lambda x: x.replace(b'pickle": false', b'pickle": true')
    )
    with pytest.raises(UnsupportedError, match="'weight' is pickled"):
        kernweave.compile(pickled)
    with pytest.raises(ModelError, match="is not a size"):
        kernweave.compile(edited(content, "model.json", lambda x: x.replace(b"Symbol(", b"print(")))
    with pytest.raises(ModelError, match="torch.export.save"):
        kernweave.compile(content[:200])


def test_a_command_reads_a_file_by_its_content(layer, tmp_path):
    (tmp_path / "layer").write_bytes(saved(layer))
    result = CliRunner().invoke(
        make_app(), ["verify", str(tmp_path / "layer"), "--shape", "input=3x4", "--json"]
    )
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["outputs"][0]["agrees"]
