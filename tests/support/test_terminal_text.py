"""No name can move a terminal's cursor, reorder its text or forge a line."""

import ast
import io
import json
import logging
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import kernweave
from kernweave import cli as commands
from kernweave.cli.reply_output import print_reply
from kernweave.generation.parts import Part
from kernweave.support.errors import KernweaveError, ModelError
from tests.helpers.dispatch_files import Graph
from tests.helpers.nets import Net
from tests.helpers.table_files import kernel, op

READABLE = "größe\u3000名前[bold]می\u200cرود"
NAME = f"{READABLE}\x1b[2J\x07\x7f\x9b\x85\u202e\u2066\u2028\r\t\nforged"
FILE = f"{NAME}\udc9b"  # as Python names a file that has the byte 0x9b
UNSAFE = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]|\nforged")


def assert_safe(text):
    assert not UNSAFE.search(text), ascii(text)
    assert READABLE in text or repr(READABLE)[1:-1] in text


def named_model(rows=NAME, kind="Relu"):
    net = Net()
    net.node(kind, net.MatMul(net.input([rows, 8], name=f"x{NAME}"), net.weight(8, 8)))
    net.nodes[-1].output[0] = NAME
    for number, node in enumerate(net.nodes):
        node.name = f"{NAME}{number}"
    return net.model(NAME)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line among files that are full of such names. @ stands for a file's name."""
    monkeypatch.chdir(tmp_path)
    for suffix, model in {"onnx": named_model(4), "odd": named_model(kind=NAME)}.items():
        Path(f"{FILE}.{suffix}").write_bytes(model.SerializeToString())
    Path(f"{FILE}.akg").write_text(json.dumps(kernel("ab", [op(NAME, "ab", "c")], "c")))
    Path(f"{FILE}.census").write_text(f"Some((0, 1)) {json.dumps({f'op {NAME}': 1})}")
    for suffix in ("table", "other"):
        leaf = {"dim": NAME + suffix, "metadata": {"attrs": {NAME: suffix}}}
        Path(f"{FILE}.{suffix}").write_text(
            json.dumps({NAME: {NAME: {NAME: leaf}}, "2.Mul12.2": {}})
        )
    graph = Graph()
    graph.op(NAME, [graph.input(1, 8)])
    graph.save(f"{FILE}.dispatch")

    def run(line):
        with pytest.raises(SystemExit) as stop:
            commands.main([word.replace("@", FILE) for word in line.split()])
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("run @.onnx -o @.npz", 0),
        ("run @.odd", 1),
        ("run @.absent", 1),
        ("run @.onnx @", 2),
        ("--@", 2),
        ("verify @.onnx", 0),
        ("verify @.onnx --precision f16", 0),
        ("verify @.onnx --target ipu21", 0),
        ("bench @.onnx --rounds 1 --trace @.json", 0),
        ("compile @.onnx -o @.kw", 0),
        ("explain @.onnx --no-measure -o @.html", 0),
        ("export @.onnx --format dispatch -o @.json", 1),
        ("export @.onnx --format c --prefix net -o @.o", 0),
        ("plan @.dispatch", 0),
        ("census @.census @.census", 0),
        ("keys @.akg", 0),
        ("table show @.table", 0),
        ("table check @.table", 3),
        ("table lookup @.table @.akg", 0),
        ("table merge @.table @.other -o @.merged", 0),
        ("tune @.onnx --budget 1ms --table @.tuned", 0),
    ],
)
def test_a_command_escapes_names(command, line, status):
    found, text = command(line)
    assert found == status, ascii(text)
    assert_safe(text)


def test_json_keeps_names_exact(command):
    _, text = command("run @.onnx --json")
    assert not UNSAFE.search(text) and json.loads(text)["outputs"][0]["name"] == NAME
    assert json.loads(command("table show @.table --json")[1])["entries"][0]["compute"] == NAME


def test_a_message_keeps_its_own_lines(command):
    first, second = command("run @.odd")[1].splitlines()
    assert first.endswith(".odd: Kernweave does not support") and second.startswith("  ")
    assert len(command("run @.akg")[1].splitlines()) == 2
    assert len(command("run @.dispatch --random-weights")[1].splitlines()) == 3
    assert command("table")[1].count("\n") > 5  # the help, which arrives as a usage error


def test_errors_and_reprs_escape_names():
    model = kernweave.compile(named_model(), threads=1)
    assert_safe(repr(model))
    assert_safe(repr(model.inputs))
    assert model.inputs[0].name == f"x{NAME}"
    with pytest.raises(KernweaveError, match="must have shape") as wrong_shape:
        model.run({f"x{NAME}": np.ones(3, "f")})
    with pytest.raises(KernweaveError) as refusal:
        kernweave.compile(named_model(kind=NAME))
    for error, count in (wrong_shape.value, 1), (refusal.value, 2), (ModelError(FILE), 1):
        for copy in error, pickle.loads(pickle.dumps(error)):
            assert_safe(str(copy))
            assert len(str(copy).splitlines()) == count


def test_warnings_and_log_lines_escape_names(tmp_path, monkeypatch, caplog):
    with pytest.warns(UserWarning) as warned:
        kernweave.InferenceSession(named_model().SerializeToString(), providers=[NAME])
    assert_safe(str(warned[0].message))
    (tmp_path / FILE).write_text("{}")
    with caplog.at_level(logging.INFO, "kernweave"):
        kernweave.compile(named_model(), table=tmp_path / FILE)
    assert caplog.messages and not any(map(UNSAFE.search, caplog.messages))


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\x1b[2J\\r"), (False, "\x1b[2J\r")])
def test_a_reply_is_escaped_on_a_terminal_and_exact_in_a_pipe(monkeypatch, is_terminal, shown):
    monkeypatch.setattr("sys.stdout", output := io.StringIO())
    output.isatty = lambda: is_terminal
    print_reply(Part("answer", piece) for piece in ["\x1b", "[2J\r", "层\n\t"])
    assert output.getvalue() == f"{shown}层\n\t\n"


def test_the_commands_print_only_through_say():
    """Only the model's own text is streamed."""
    for path in Path(commands.__file__).parent.glob("*.py"):
        names = {x.id for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Name)}
        assert "print" not in names or path.name == "reply_output.py", path
