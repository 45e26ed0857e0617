"""Under a cap on the address space, each entry point fails with an error that says what for."""

import contextlib
import io
import os
import re
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

import kernweave
from kernweave.cli import main
from tests.frontends.onnx.test_control_flow import loop, tensor
from tests.helpers.checks import only
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated
from tests.helpers.skips import unsuitable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason=unsuitable("reads /proc"))
MB = 1 << 20


@contextlib.contextmanager
def room_for(size):
    """No more than so many further bytes can be mapped."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def failure(action, room=300 * MB):
    try:
        with room_for(room):
            action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)


def wide_layer(depth=9_000_000, columns=64):
    """Weights are packed a few columns at a time, and by default even those take too much room."""
    net = Net()
    weights = net.Expand(np.ones((1, 1), "f"), [depth, columns], name="wide")
    return net.model(net.MatMul(net.input([1, depth]), weights, name="layer"))


def stacking_loop():
    net = Net()
    x, turns = net.input(["n"]), net.input([], "int64")

    def body(turn, going, state):
        return [going, net.Neg(state), net.Abs(state)]

    return net.model(loop(net, turns, True, [x], body, 2, tensor(shape=["n"]))[1])


def outer_products():
    net = Net()
    x = net.input(["n"])
    square = net.Mul(net.Unsqueeze(x, [0]), net.Unsqueeze(x, [1]), name="square")
    return net.model(square), net.model(net.MatMul(net.Softmax(square, axis=0), x))


def command(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(arguments)
    raise kernweave.KernweaveError(text.getvalue())


def failures_of_models(folder):
    found, ones = {}, np.ones(MB, "f")
    square, inner = (kernweave.compile(x, threads=1) for x in outer_products())
    looping = kernweave.compile(stacking_loop(), threads=1)
    session = kernweave.InferenceSession(outer_products()[0].SerializeToString())
    (path := Path(folder, "wide.onnx")).write_bytes(wide_layer().SerializeToString())
    found["compile"] = failure(lambda: kernweave.compile(path))
    found["map"] = failure(lambda: kernweave.compile(wide_layer(14_000, 14_000)))
    found["int8"] = failure(lambda: kernweave.compile(wide_layer(30_000, 30_000), precision="int8"))
    found["session"] = failure(lambda: kernweave.InferenceSession(path))
    found["command"] = failure(lambda: command("compile", str(path), "-o", f"{folder}/wide.kw"))
    found["input"] = failure(lambda: square(x0=huge(1 << 30)))
    found["session's input"] = failure(lambda: session.run(None, {"x0": huge(1 << 30)}))
    found["output"] = failure(lambda: square(x0=ones))
    found["arena"] = failure(lambda: inner(x0=ones))
    found["stack"] = failure(lambda: looping(x0=ones, x1=36))
    found["turn"] = failure(lambda: looping(x0=ones, x1=500))
    with room_for(300 * MB):
        assert only(looping(x0=ones, x1=20)).shape == (20, MB)
        assert only(square(x0=[2.0])).tolist() == [[4]] and only(inner(x0=[2.0])).tolist() == [2]
    assert [x.name for x in Path(folder).iterdir()] == ["wide.onnx"]

    cache = kernweave.QSACache(kv_heads=1, head_dim=1, index_dim=1024, ratio=1)
    rows = [huge(1, 1, 1 << 14, 1), huge(1, 1, 1 << 14, 1), huge(1, 1 << 14, 1024)]
    cache.append(*rows)
    snapshot = cache.snapshot()
    found["snapshot"] = failure(cache.snapshot, 20 * MB)
    found["view"] = failure(cache.view, 20 * MB)
    found["restore"] = failure(lambda: cache.restore(snapshot), 20 * MB)
    cache.trim((1 << 14) - 1)
    found["append"] = failure(lambda: cache.append(*(x[..., 1:, :] for x in rows)), 20 * MB)
    return found | {"tokens": str(cache.offset)}


EXPECTED = {
    "compile": "UnsupportedError: not enough memory to pack the weights .*9000000.*'(wide|layer)'",
    "map": "UnsupportedError: not enough memory to compile .* bytes cannot be mapped",
    "int8": "UnsupportedError: not enough memory to compile MatMul node 'layer'",
    "session": "NotImplemented: not enough memory to pack",
    "command": "KernweaveError: kernweave: not enough memory to pack",
    "input": "InputError: not enough memory for a dense copy of input 'x0'",
    "session's input": "InvalidArgument: not enough memory for a dense copy of input 'x0'",
    "output": "InputError: not enough memory .* output 't2' takes 4,398,[0-9,]* bytes.*'square'",
    "arena": "InputError: not enough memory .* the intermediate tensors take .* node",
    "stack": "InputError: not enough memory to stack the results of Loop",
    "turn": "InputError: not enough memory .* node",
    "snapshot": "InputError: not enough memory to copy the cache",
    "view": "InputError: not enough memory to copy the pooled keys",
    "restore": "InputError: not enough memory for 16384 rows of raw",
    "append": "InputError: not enough memory to append",
    "tokens": "1$",
}


@pytest.mark.slow
def test_models_and_caches(tmp_path):
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}  # others reserve room in advance
    found = call_isolated(failures_of_models, str(tmp_path), env=environment)
    assert not {name: found[name] for name, x in EXPECTED.items() if not re.match(x, found[name])}


def failures_of_first_calls():
    """Each call outgrows the workspace, so that every turn takes its state from the allocator."""
    net = Net()
    x, turns = net.input(["n"]), net.input([], "int64")

    def body(turn, going, state):
        return [going, net.Softmax(state, axis=0), net.ReduceSum(state)]

    model = net.model(loop(net, turns, True, [x], body, 2, tensor(shape=["n"]))[1])
    ones = np.ones(MB, "f")
    models = [kernweave.compile(model, threads=1) for _ in range(4)]
    return [failure(lambda run=run: run(x0=ones, x1=100), 40 * MB) for run in models]


def test_a_first_call_needs_no_more_memory_for_more_turns():
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
    assert call_isolated(failures_of_first_calls, env=environment) == ["no error"] * 4


def failure_of_a_decoder(folder):
    state = kernweave.Decoder(folder, threads=1, chunk=64).start()
    state.feed([1, 2, 3])
    expected = state.feed([4])
    state.trim(1)
    found = failure(lambda: state.feed([5] * 2000, logits=2000), 200 * MB)
    return found, state.tokens, bool((state.feed([4]) == expected).all())


def test_a_decoder_keeps_its_sequence(tmp_path):
    from tests.helpers.language_models import saved_model  # the child processes need no PyTorch

    sizes = {"vocab_size": 20_000, "max_position_embeddings": 4000}
    saved_model(tmp_path, "llama", num_hidden_layers=1, **sizes)
    message, tokens, is_right = call_isolated(failure_of_a_decoder, str(tmp_path))
    assert message.startswith("InputError: not enough memory")
    assert tokens == [1, 2, 3] and is_right
