"""A user's tour of the product, for an environment that has only the run-time dependencies.

It runs as a script in an empty folder, and reaches each library where the product does. A second
run, with the argument `serve`, needs that extra.
"""

import contextlib
import functools
import importlib
import io
import json
import os
import pickle
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import kernweave
from benchmarks.servers import KERNWEAVE, running
from kernweave import cli
from kernweave.cli.commands import make_app
from tests.helpers.nets import Net
from tests.helpers.scripted_model import save_lookup_model

SHA = "0123456789" * 4


def command(line, status=0):
    """What it printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            cli.main(line.split())
        except SystemExit as stop:
            assert stop.code == status, (line, stop.code, printed.getvalue())
    return printed.getvalue()


def every_module_imports():
    for module in pkgutil.walk_packages(kernweave.__path__, "kernweave."):
        try:
            importlib.import_module(module.name.removesuffix(".__main__"))
        except ModuleNotFoundError as error:
            extras = ["torch", "sympy", "ray", "pyarrow"]
            extras += ["llguidance", "prometheus", "pydantic", "starlette", "uvicorn"]
            assert any(extra in str(error) for extra in extras), module.name


@functools.cache
def classifier():
    """A model, an input and NumPy's answer. It is saved with its weights in a second file."""
    net, rng = Net(), np.random.default_rng(0)
    x, weights = (rng.standard_normal(shape, np.float32) for shape in ((3, 32), (32, 16)))
    scores = net.MatMul(net.input(["rows", 32], name="x"), weights)
    model = net.model(net.Softmax(net.Relu(scores)))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.data")
    powers = np.exp(np.maximum(x @ weights, 0))
    return x, powers / powers.sum(1, keepdims=True)


def assert_answer(model, x, expected):
    (found,) = model(x=x).values()
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7)


def models_compile_and_run():
    x, expected = classifier()
    model = kernweave.compile("model.onnx")
    model.save("saved.kw")
    for each in (model, kernweave.load("saved.kw"), pickle.loads(pickle.dumps(model))):
        assert_answer(each, x, expected)
    (found,) = kernweave.InferenceSession("model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7)


def narrow_types_are_read():
    names = ["bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn", "int4", "uint2"]
    net, values = Net(opset=25), np.array([1, 2, 2, 1, 2], np.float32)
    x = net.input([5], name="x")
    narrow = (values.astype(getattr(ml_dtypes, name)) for name in names)
    total = net.Sum(*(net.Mul(net.cast(constant, "float32"), x) for constant in narrow))
    assert_answer(kernweave.compile(net.model(total)), values, len(names) * values**2)


def a_function_of_the_model_is_inlined():
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        main (float[n] x) => (float[n] y) { y = own.Twice(x) }
        <domain: "own", opset_import: ["": 21]>
        Twice (a) => (b) { b = Add(a, a) }
    """)
    assert_answer(kernweave.compile(source), np.float32([1, 2]), [2, 4])


def commands_work():
    x, expected = classifier()
    np.save("x.npy", x)
    command("compile model.onnx -o model.kw")
    assert json.loads(command("run model.kw -i x.npy -o y.npz --threads 2 --json"))["threads"] == 2
    with np.load("y.npz") as outputs:
        np.testing.assert_allclose(*outputs.values(), expected, rtol=1e-4, atol=1e-7)
    for line in ("verify", "plan", "census", "explain -o page.html", "export --format c -o net.o"):
        assert command(f"{line} model.onnx --shape x=3x32")
    assert "</html>" in Path("page.html").read_text() and Path("net.h").exists()
    assert "missing.onnx" in command("run missing.onnx", 1)


def commands_explain_themselves():
    names = [entry.name for entry in make_app().registered_commands]
    listed = command("--help")
    assert all(name in listed for name in names) and "Usage" in command("", 2)
    for name in [*names, "table show", "table merge"]:
        assert f"Usage: kernweave {name}" in command(f"{name} --help")
        assert "Missing argument" in command(name, 2)
        assert "--wrong" in command(f"{name} --wrong", 2)
    assert "Missing option" in command("export model.onnx", 2)
    for option in ("--threads 0", "--seed many", "--shape x=?"):
        assert option.split()[0] in command(f"run model.onnx {option}", 2)


def save_language_model(folder):
    """Its layer adds nothing, and its head maps each byte to the next: "a" is followed by "b"."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    rows = np.random.default_rng(0).choice([-1.0, 1.0], (tokenizer.get_vocab_size(), 64))
    save_lookup_model(folder, rows, np.roll(rows, 1, axis=0), 2048, ml_dtypes.bfloat16)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content | tojson }}<end>{% endfor %}p"
    settings = {"chat_template": template, "tokenizer_class": "Qwen2Tokenizer"}
    settings |= dict.fromkeys(["unk_token", "eos_token", "pad_token"], "<end>")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def hub_snapshot(repository, revision):
    """Where the hub's cache keeps a revision's files."""
    home = Path(os.environ["HF_HUB_CACHE"], f"models--{repository.replace('/', '--')}")
    (home / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
    (home / "refs" / revision).write_text(SHA)
    return home / "snapshots" / SHA


def text_is_generated():
    save_language_model(hub_snapshot("owner/letters", "main"))
    decoder = kernweave.Decoder("owner/letters")
    state = decoder.start()
    assert "".join(decoder.generate("a", chat=False, max_tokens=3, state=state)) == "bcd"
    state.save("snapshot")
    assert list(decoder.start("snapshot").tokens) == list(state.tokens)
    assert "qrs" in command("generate owner/letters --prompt hello<end> --max-tokens 3")
    with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(b"hello\n"))):
        assert "qrs" in command("chat owner/letters --max-tokens 3")
    assert "pip install 'kernweave[serve]'" in command("serve owner/letters", 1)


def the_server_answers():
    schema = {"type": "object", "properties": {"x": {"const": 7}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    chat = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 200}
    with running(*KERNWEAVE, "owner/letters") as server:
        connection = server.connect(60)

        def answer(path, body=None):
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return connection.getresponse().read()

        assert b'"text":"q' in answer("/v1/messages", chat | {"stream": True, "max_tokens": 3})
        called = answer("/v1/chat/completions", chat | {"tools": [tool], "tool_choice": "required"})
        call = json.loads(called)["choices"][0]["message"]["tool_calls"][0]
        assert json.loads(call["function"]["arguments"]) == {"x": 7}
        assert b"kernweave_generated_tokens_total" in answer("/metrics")


def hub_addresses_are_read():
    x, expected = classifier()
    (folder := hub_snapshot("owner/net", "v2") / "onnx").mkdir(parents=True)
    for name in ("model.onnx", "model.data"):
        Path(name).rename(folder / name)
    assert_answer(kernweave.compile("hf://owner/net@v2/onnx/model.onnx"), x, expected)
    assert "hf://owner/absent/m.onnx" in command("run hf://owner/absent/m.onnx", 1)


if __name__ == "__main__" and sys.argv[1:] == ["serve"]:
    the_server_answers()
elif __name__ == "__main__":
    every_module_imports()
    models_compile_and_run()
    narrow_types_are_read()
    a_function_of_the_model_is_inlined()
    commands_work()
    commands_explain_themselves()
    text_is_generated()
    hub_addresses_are_read()
