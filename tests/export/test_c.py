"""Models in C programs, on this processor and on emulated ones."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.machine.target import host_architecture
from tests.end_to_end.test_minilm import ADDRESS, engines, padded_batch  # noqa: F401
from tests.helpers import layers
from tests.helpers.c_programs import Example, export, link, tool
from tests.helpers.checks import assert_close, assert_identical, only, onnxruntime_of
from tests.helpers.descriptions import Builder
from tests.helpers.nets import Net
from tests.helpers.skips import unsuitable

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason=unsuitable("exports are made on Linux")
)
IDS = {"x0": np.array([3, 49, -50])}


def lookup(seed=0):
    net = Net(seed=seed)
    rows = net.Gather(net.weight(50, 512), net.input(["n"], "int64"), name="rows")
    return net.model(layers.dense(net, net.Tanh(layers.dense(net, rows, 512, 64)), 64, 40))


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return Example(lookup(), tmp_path_factory.mktemp("c"))


@pytest.mark.slow
def test_minilm(engines, rng, tmp_path):  # noqa: F811
    (model, peer), program = engines, Example(ADDRESS, tmp_path)
    for batch, length, threads in [(1, 1, 1), (1, 128, 2), (3, 53, 0)]:
        feeds = padded_batch(rng, batch, length)
        outputs = program.run(feeds, threads)
        assert_close(outputs, peer(feeds), 1e-4)
        assert_identical(outputs, model.run(feeds))
    assert "513" in program.refusal(padded_batch(rng, 1, 513))


@pytest.mark.slow
@pytest.mark.parametrize("build", [layers.encoder, layers.residual_network])
def test_on_aarch64(build, tmp_path):
    net = Net()
    model = net.model(build(net))
    program = Example(model, tmp_path, target="aarch64")
    for threads, sizes in enumerate([(1, 1, 9, 9), (2, 37, 33, 47), (3, 70, 64, 61)], 1):
        feeds = net.feeds(**dict(zip("bshw", sizes, strict=True)))
        assert_close(program.run(feeds, threads), onnxruntime_of(model)(feeds))


def test_arms_dot_product_and_a_processor_without_it(tmp_path):
    net = Net()
    weights = net.rng.integers(-128, 128, (70, 133), np.int8)
    model = net.model(net.MatMulInteger(net.input(["n", 70], "uint8"), weights))
    program = Example(model, tmp_path, target="aarch64+dotprod")
    x = net.rng.integers(0, 256, (19, 70), np.uint8)
    np.testing.assert_array_equal(only(program.run({"x0": x})), x.astype(np.int32) @ weights)
    program.launcher = [tool("qemu-aarch64"), "-cpu", "cortex-a53"]
    assert "this machine lacks dotprod" in program.refusal({"x0": x})


@pytest.mark.skipif(host_architecture() != "x86_64", reason=unsuitable("needs x86's C compiler"))
@pytest.mark.parametrize(
    ("name", "enough", "older", "lacking"),
    [("x86-64-v2", "Nehalem", "core2duo", "sse4.1"), ("x86-64-v3", "Haswell", "Nehalem", "avx")],
)
def test_on_the_oldest_x86_of_a_target_and_one_before(tmp_path, name, enough, older, lacking):
    program = Example(lookup(), tmp_path, target=name)
    program.launcher = [tool("qemu-x86_64"), "-cpu", enough]
    assert_close(program.run(IDS), onnxruntime_of(lookup())(IDS))
    program.launcher[-1] = older
    assert f"built for {name}, but this machine lacks {lacking}" in program.refusal(IDS)


@pytest.mark.slow
def test_a_server_with_two_models_threads_forks_and_mistakes(tmp_path):
    for seed, name in enumerate(["first", "second"]):
        export(lookup(seed), tmp_path / f"{name}.o")
    link(tmp_path, Path(__file__).with_name("c_server.c"), "first.o", "second.o")
    done = subprocess.run(["./program"], cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout
    expected = only(onnxruntime_of(lookup())({"x0": np.arange(300) * 7 % 50}))
    np.testing.assert_allclose(np.frombuffer(done.stderr, "f"), expected.ravel(), atol=1e-4)


def test_only_the_interface_is_exported_and_only_the_c_library_is_needed(example):
    command = [tool("nm"), "--extern-only", "--defined-only", example.folder / "net.o"]
    names = {x.split()[-1] for x in subprocess.check_output(command, text=True).splitlines()}
    calls = ["input", "output", "output_shapes", "open", "threads", "run", "close"]
    assert names == {f"net_{call}" for call in calls}
    command = [tool("cc"), "-shared", "-nostdlib", "-Wl,--no-undefined", "net.o", "-o", "net.so"]
    subprocess.run([*command, "-lc", "-lm", "-lpthread"], cwd=example.folder, check=True)


def test_an_index_out_of_range_and_no_rows(example):
    assert "'rows'" in (message := example.refusal({"x0": np.array([1, 50])}))
    assert "index 50 is out of range" in message
    assert only(example.run({"x0": np.zeros(0, np.int64)})).shape == (0, 40)


def test_weights_that_are_not_the_models(example):
    whole = (example.folder / "net.weights").read_bytes()
    for content, message in [
        (b"", "not a file of Kernweave weights"),
        (whole[:20], "truncated"),
        (whole[:-1], "truncated"),
        (whole[:8] + b"\2" + whole[9:], "format version is 2"),
        (whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:], "checksum"),
    ]:
        (example.folder / "bad").write_bytes(content)
        assert message in example.refusal(IDS, weights="bad")
    assert "absent: No such file" in example.refusal(IDS, weights="absent")


def shared_memory_ids(text):
    """Returns the IDs of the System V shared memory in a process's maps."""
    return {line.split()[4] for line in text.splitlines() if "/SYSV" in line}


def test_processes_share_weights_whose_file_is_overwritten(tmp_path):
    export(lookup(7), tmp_path / "net.o")
    link(tmp_path, Path(__file__).with_name("c_holder.c"), "net.o")
    whole, command = (tmp_path / "net.weights").read_bytes(), ["./program", "net.weights"]
    expected = only(onnxruntime_of(lookup(7))({"x0": np.array([3])})).ravel()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    holders = [subprocess.Popen(command, cwd=tmp_path, **pipes) for _ in range(4)]
    try:
        (first,) = {holder.stdout.readline() for holder in holders}
        np.testing.assert_allclose(np.array(first.split(), float), expected, atol=1e-4)
        for content in (b"", whole[:64] + bytes(len(whole) - 64)):
            (tmp_path / "net.weights").write_bytes(content)
            for holder in holders:
                holder.stdin.write(b"\n")
                assert holder.stdout.readline() == first
        refused = subprocess.run(command, cwd=tmp_path, input=b"", capture_output=True)
        assert b"damaged" in refused.stdout
        maps = [Path(f"/proc/{holder.pid}/maps").read_text() for holder in holders]
        (memory_id,) = shared_memory_ids("".join(maps))
        assert all(map(shared_memory_ids, maps))
    finally:
        for holder in holders:
            holder.kill()
            holder.communicate()
    listed = Path("/proc/sysvipc/shm").read_text().splitlines()
    assert memory_id not in [line.split()[1] for line in listed]


@pytest.mark.slow
def test_narrow_types_sizes_that_must_agree_and_hostile_names(tmp_path):
    net = Net()
    x = net.input(["n", 64], "float16", name='*/ "%s%n\\\n#error')
    y = net.Add(net.cast(x, "float32"), net.input(["n", 64]))
    model = net.model(net.cast(layers.dense(net, y, 64, 48), "float16"), net.Less(y, 0.0))
    program, feeds = Example(model, tmp_path, "--precision", "bf16"), net.feeds(n=21)
    assert_identical(program.run(feeds), kernweave.compile(model, precision="bf16").run(feeds))
    assert "%s%n" in program.refusal(feeds | {"x1": feeds["x1"][:2]})


def test_an_input_that_is_updated(tmp_path, rng):
    b = Builder()
    total, step = b.input("total", [300]), b.input("step", [300])
    (tmp_path / "k.json").write_text(json.dumps(b.finish(b.store(total, b.op("Add", total, step)))))
    feeds = dict(zip(["total", "step"], rng.standard_normal((2, 300), "f"), strict=True))
    found = Example(tmp_path / "k.json", tmp_path).run(feeds)["total"]
    np.testing.assert_array_equal(found, feeds["total"] + feeds["step"])


def test_what_cannot_be_exported_leaves_no_file(cli, tmp_path):
    net = Net()
    onnx.save(net.model(net.Neg(net.input([1] * 17))), "deep.onnx")
    onnx.save(lookup(), "m.onnx")
    for arguments, message in [
        ("deep.onnx -o net.o", "cannot export deep.onnx to C"),
        ("m.onnx -o net.o --target cuda", "runs on a CPU"),
        ("m.onnx -o net.o --target x86-64,aarch64", "several targets"),
        ("m.onnx -o 3d.o", "give another --prefix"),
        ("m.onnx -o net.o --prefix sem", "the C library has a sem_open"),
        ("m.onnx -o no/net.o", "cannot write"),
    ]:
        assert message in " ".join(cli(f"export {arguments} --format c", 1).split())
    assert {path.name for path in tmp_path.iterdir()} == {"deep.onnx", "m.onnx"}
