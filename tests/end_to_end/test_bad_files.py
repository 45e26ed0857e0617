"""Files that ask for too much, are not what they seem, or once broke a reader under fuzzing."""

import io
import json
import os
import zipfile
from random import Random

import numpy as np
import pytest
import safetensors.numpy

import kernweave
from fuzz.compiling import Models
from fuzz.mutators import mutated, zipped
from fuzz.readers import READERS, written
from fuzz.seeds import language_models
from fuzz.seeds.onnx_models import parsed
from kernweave import KernweaveError
from kernweave.contract.symbolic import Symbol
from kernweave.frontends.onnx import scope
from kernweave.generation import template
from kernweave.generation.snapshot_file import checksum_of
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32
from kernweave.ir.interpreter import check_foldable
from kernweave.support import input_files, limits
from kernweave.support.errors import ArtifactError, ModelError
from kernweave.support.json_fields import parse_json

STAND_INS = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n" + b" " * 999,
    "HTML page": b"\xef\xbb\xbf\n<!DOCTYPE html><html>" + b" " * 999,
}
# Each kind of file that a reader opens, with the seed that has one.
FILES = [
    ("onnx", -1, "model.onnx"),
    ("onnx", -1, "weights.bin"),
    ("akg", 0, "kernel.json"),
    ("dispatch", 1, "constants.bin"),
    ("decoder", 1, "config.json"),
    ("decoder", 1, "model.safetensors.index.json"),
    ("decoder", 1, "model-1.safetensors"),
    ("gguf", 0, "model.gguf"),
    ("gguf", 2, "model-00002-of-00002.gguf"),
    ("tokenizer", 0, "tokenizer.json"),
    ("tokenizer", 0, "tokenizer_config.json"),
    ("tokenizer", 0, "generation_config.json"),
    ("tokenizer", 1, "chat_template.jinja"),
    ("snapshot", 0, "state.kws"),
    ("table", 0, "table.json"),
    ("census", 0, "census.txt"),
    ("machine", 0, "machine.toml"),
    ("arrays", 0, "x.npy"),
]


@pytest.fixture
def read(tmp_path):
    return lambda reader, files: READERS[reader].read(written(files, tmp_path), Models())


@pytest.fixture
def plan(read):
    def plan(model):
        model = parsed(model) if isinstance(model, str) else model
        read("onnx", {"model.onnx": model.SerializeToString()})

    return plan


@pytest.mark.parametrize(("reader", "seed", "name"), FILES)
def test_what_stands_in_for_a_file_is_named(read, tmp_path, reader, seed, name):
    files = READERS[reader].seeds()[seed]
    for what, content in STAND_INS.items():
        with pytest.raises(KernweaveError, match=f"{name}: .*{what}"):
            read(reader, files | {name: content})
    first = written(files, tmp_path)
    (tmp_path / name).unlink()
    os.mkfifo(tmp_path / name)
    with pytest.raises(KernweaveError, match=f"{name}: this is a pipe"):
        READERS[reader].read(first, Models())


@pytest.mark.parametrize("reader", sorted(READERS.keys() - {"pt2", "artifact"}))
def test_mutated_files_are_accepted_or_refused(read, reader):
    rng, seeds, refused = Random(0), READERS[reader].seeds(), 0
    read(reader, seeds[0])
    for _ in range(runs := 6 if reader in ("decoder", "gguf") else 40):
        try:
            read(reader, mutated(rng, rng.choice(seeds)))
        except KernweaveError:
            refused += 1
    assert refused > runs // 5


def _node(text, shape="1, 2, 4, 4", constants=""):
    return f"g (float[{shape}] x) => (float[] y) <{constants or 'int64 one = {1}'}> {{ {text} }}"


ONES = ", ".join(["1"] * 33)
HUGE = "int64[2] s = {1000000, 1000000}"
FILTER = "float[2, 1, 1, 1] w = {1, 2}"
BAD_MODELS = {
    "input 'x': a tensor has 33 axes, and the limit is 32": _node("y = Neg(x)", ONES),
    "input 'x': a tensor is too large": _node("y = Neg(x)", f"{2**32}, {2**32}"),
    "its axes span 18,446,744,073,709,551,616": _node("y = Neg(x)", f"0, {2**32}, {2**32}"),
    "Expand node 'y': a tensor is too large": _node(
        "y = Expand(x, s)", "n, 1", f"int64[3] s = {{{2**62}, 1, 4}}"
    ),
    "Trilu node 'm': computing a constant takes a tensor of 1,000,000,000,000": _node(
        "c = ConstantOfShape(s) m = Trilu(c) y = MatMul(x, m)", "1, 1000000", HUGE
    ),
    "Range node 'r': computing a constant": _node(
        "r = Range(one, far, one) y = ReduceSum(r)",
        "1",
        f"int64 one = {{1}}, int64 far = {{{2**40}}}",
    ),
    "input 1 lists 1,000,000 sizes": _node(
        "c = ConstantOfShape<value = int64[1] {1}>(s) y = Expand(x, c)",
        "1",
        "int64[1] s = {1000000}",
    ),
    "a window has 1,000,000,000,000 taps": _node(
        "y, i = MaxPool<kernel_shape = [1000000, 1000000]>(x)", "1, 1, h, w"
    ),
    "a stride, a dilation or a pad of": _node(
        f"y = MaxPool<kernel_shape = [1, 1], strides = [1, {2**62}]>(x)"
    ),
    "it has a stride of 2,147,483,648": _node(
        f"y = ConvTranspose<strides = [1, {2**31}]>(x, w)", constants=FILTER
    ),
    "its strides make 1,000,000 phases": _node(
        "y = ConvTranspose<strides = [1000, 1000], group = 2>(x, w)", constants=FILTER
    ),
    "a bin has 1,000,000 samples": _node(
        "y = RoiAlign<sampling_ratio = 1000>(x, box, image)",
        constants="float[1, 4] box = {0, 0, 3, 3}, int64[1] image = {0}",
    ),
    "it sums over 2,147,483,648 channels": _node(f"y = LRN<size = {2**31}>(x)"),
    "Split node 'y': it makes 2,147,483,648 parts": _node(f"y = Split<num_outputs = {2**31}>(x)"),
    "DFT node 'y': a tensor is too large": _node(
        "y = DFT(x, n)", "1, 4, 1", f"int64 n = {{{2**62 + 135}}}"
    ),
    "GridSample node 'y': it blends 1,048,576": _node(
        "y = GridSample(x, x)", ", ".join(["1"] * 21 + ["20"])
    ),
    "'axes' is FLOATS, but the schema has INTS": _node("y = ReduceSum<axes = [1.5]>(x)"),
    "'equation' is INT": _node("y = Einsum<equation = 3>(x)"),
    "'body' is FLOAT": _node("y = Loop<body = 1.5>(one)"),
    "its value must be a tensor": _node("y = ConstantOfShape<value = 1.5>(one)"),
    "ReduceMax node 'y': .*infinity": _node(
        "f = Div(x, x) z = Exp(big) y = ReduceMax(f, z)", "2", "float[1] big = {1000}"
    ),
    "Softplus node 'y'": _node("i = Cast<to = 7>(x) y = Softplus(i)"),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_onnx_model_is_refused_where_it_is_bad(plan, message):
    with pytest.raises(ModelError, match=message):
        plan(BAD_MODELS[message])


def test_an_opset_version_past_32_bits_is_no_crash(plan):
    model = parsed(_node("y = own.Unknown(x)"))
    model.opset_import[1].version = 2**40
    with pytest.raises(KernweaveError, match="does not support\n  own.Unknown"):
        plan(model)


def test_a_name_that_is_not_text_is_refused(read):
    content = parsed(_node("y = Neg(x)", "rows")).SerializeToString()
    with pytest.raises(ModelError, match="is not UTF-8"):
        read("onnx", {"model.onnx": content.replace(b"rows", b"r\xff\xffs")})


def _functions(count, calls, last="Neg"):
    """Each calls the next so many times."""
    text = "g (float[2] x) => (float[] y) { y = own.F0(x) }"
    for n in range(count):
        callee = f"own.F{n + 1}" if n + 1 < count else last
        body = " ".join(f"v{k + 1} = {callee}(v{k})" for k in range(calls))
        text += (
            f'<domain: "own", opset_import: ["": 21, "own": 1]> F{n}(v0) => (v{calls}) {{{body}}}'
        )
    return text


def test_functions_are_measured_before_they_are_inlined(plan):
    plan(_functions(3, 2))
    with pytest.raises(ModelError, match="that would make 2,199,023,255,551 nodes"):
        plan(_functions(40, 2))
    with pytest.raises(ModelError, match="calls lie 49 deep"):
        plan(_functions(60, 1))
    with pytest.raises(ModelError, match="calls itself"):
        plan(_functions(2, 1, "own.F0"))
    model = parsed(_functions(12, 2))
    model.functions[-1].node[0].doc_string = "." * 2**21
    with pytest.raises(ModelError, match="that would make .* bytes"):
        plan(model)


def test_loops_within_loops_are_not_written_out_for_ever(plan, monkeypatch):
    monkeypatch.setattr(scope, "MOST_INNER_GRAPHS", 200)
    body = "v0 = Neg(s0)"
    for n in range(12):
        body = f"""v{n + 1} = Loop(four, "", s{n + 1}) <body = b (int64 i, bool c, float[2] s{n})
            => (bool c, float[2] v{n}) {{ {body} }}>"""
    with pytest.raises(ModelError, match="written out 201 times"):
        plan(f"g (float[2] s12) => (float[] v12) <int64 four = {{4}}> {{ {body} }}")


@pytest.mark.parametrize("step", ["Mul({0}, {0})", "Mod({0}, t)", "Mul({0}, big)"])
def test_size_arithmetic_that_would_explode_is_left_to_run_time(step):
    steps = " ".join(f"s{n + 1} = {step.format(f's{n}')}" for n in range(30))
    text = f"""g (float[n] x, float[m] z) => (int64[1] s30) <int64 big = {{{3**30}}}>
        {{ s0 = Shape(x) t = Shape(z) {steps} }}"""
    want = np.array([3])
    for _ in range(30):
        want = want % 2 if "Mod" in step else want * (3**30 if "big" in step else want)
    feeds = {"x": np.zeros(3, np.float32), "z": np.zeros(2, np.float32)}
    assert kernweave.compile(parsed(text)).run(feeds)["s30"] == want


def test_sizes_that_overflow_in_a_call_are_refused():
    text = """g (float[1, 1] x, int64[2] s) => (float[] y) <int64 axis = {0}>
        { e = Expand(x, s) c = CumSum(e, axis) y = ReduceMax(c) }"""
    model = kernweave.compile(parsed(text))
    for size in (2**31, 2**32, 2**62):  # the bytes, or the elements, wrap to 0
        with pytest.raises(KernweaveError, match="not enough memory"):
            model(x=np.ones((1, 1), np.float32), s=np.array([size, size]))


def test_a_formula_cannot_grow_without_end():
    size = other = Symbol("n").expr + 1
    with pytest.raises(ModelError, match="formula has .* factors"):
        for _ in range(40):
            size = size * size
    with pytest.raises(ModelError, match="formula has .* factors"):
        for _ in range(40):
            other = other * other // Symbol("k").expr


def test_the_limits_admit_the_largest_real_tensors():
    b = Builder()
    b.input("scores", FLOAT32, (8, 128, 2**17, 2**17))
    experts = b.weight(lambda: pytest.fail("it is never read"), FLOAT32, (512, 8192, 8192))
    check_foldable(b.apply("mul", b.swap_last(experts), 2))


def test_json_has_limits_on_depth_and_numbers():
    assert parse_json(b"[" * 64 + b"]" * 64, "f", ModelError).elements()
    for depth in (65, 100_000):
        with pytest.raises(ModelError, match="^f: .* past the limit of 64"):
            parse_json(b"[" * depth + b"]" * depth, "f", ModelError)
    with pytest.raises(ModelError, match="fits in 64 bits"):
        parse_json(b"[1e30]", "f", ModelError).elements()[0].integer()
    with pytest.raises(ModelError, match="a float can hold"):
        parse_json(b"[%d]" % 10**400, "f", ModelError).elements()[0].number()


@pytest.mark.parametrize(
    ("reader", "start", "limit"),
    [
        ("onnx", b"\x08", limits.LARGEST_ONNX_BYTES),
        ("akg", b"{".ljust(4096), limits.LARGEST_TEXT_BYTES),
        ("table", b"{", limits.LARGEST_TEXT_BYTES),
        ("machine", b"#", limits.LARGEST_MACHINE_BYTES),
    ],
    ids=["onnx", "akg", "table", "machine"],
)
def test_a_vast_file_is_refused_unread(tmp_path, reader, start, limit):
    (path := tmp_path / "vast").write_bytes(start)
    os.truncate(path, limit + 1)  # sparse
    with pytest.raises(KernweaveError, match=f"vast: the file has {limit + 1:,} bytes"):
        READERS[reader].read(path, Models())


def test_a_zip_bomb_is_refused_unopened(read, monkeypatch):
    monkeypatch.setattr(input_files, "MOST_UNPACKED_BYTES", 1000)
    np.save(buffer := io.BytesIO(), np.zeros(10**5, np.float32))
    members = {"x.npy": buffer.getvalue()}
    read("arrays", {"x.npz": zipped(members)})
    with pytest.raises(KernweaveError, match="x.npz: the archive unpacks to 400,128 bytes"):
        read("arrays", {"x.npz": zipped(members, zipfile.ZIP_DEFLATED)})
    with pytest.raises(KernweaveError, match="other than deflate"):
        read("arrays", {"x.npz": zipped(members, zipfile.ZIP_BZIP2)})


@pytest.mark.parametrize(
    "change",
    [{"logits": np.zeros(0, np.float32)}, {"layers.0.state": np.zeros(3, np.float32)}],
    ids=["logits", "state"],
)
def test_a_snapshot_with_a_right_checksum_and_wrong_arrays_is_refused(read, change):
    content = READERS["snapshot"].seeds()[0]["state.kws"]
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    arrays = safetensors.numpy.load(content) | change
    facts = header["__metadata__"] | {"checksum": checksum_of(arrays)}
    with pytest.raises(ArtifactError, match=f"state.kws: damaged: '{min(change)}' is not float32"):
        read("snapshot", {"state.kws": safetensors.numpy.save(arrays, facts)})


def test_a_snapshot_with_an_empty_array_of_impossible_shape_is_refused(read):
    content = READERS["snapshot"].seeds()[0]["state.kws"]
    end = 8 + int.from_bytes(content[:8], "little")
    empty = {"dtype": "F32", "shape": [2**63 - 1, 0, 4], "data_offsets": [0, 0]}
    header = json.dumps(json.loads(content[8:end]) | {"spare": empty}).encode()
    with pytest.raises(ArtifactError, match="state.kws: damaged.*too big"):
        read("snapshot", {"state.kws": len(header).to_bytes(8, "little") + header + content[end:]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{{ 9 ** (9 ** 99) }}", "bits"),
        ("{{ 'a' * 10 ** 12 }}", "works on a value"),
        ("{% for a in range(200) %}{{ 'a' * 999 }}{% endfor %}", "writes"),
    ],
)
def test_a_chat_template_cannot_run_for_ever(read, monkeypatch, text, message):
    monkeypatch.setattr(template.fuel, "MOST_TEMPLATE_STEPS", 20_000)
    files = language_models.tokenizers_and_templates()[1]
    with pytest.raises(ModelError, match=f"chat_template.jinja: .*{message}"):
        read("tokenizer", files | {"chat_template.jinja": text.encode()})


def test_a_long_conversation_is_within_a_template_s_limit():
    messages = [{"role": "user", "content": "word " * 20_000}] * 10
    text = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert template.render(text, {"messages": messages}) == "word " * 200_000


def test_broken_json_that_the_tokenizers_library_accepts(read):
    files = language_models.tokenizers_and_templates()[1]
    broken = files["tokenizer.json"].replace(b"{", b'{"stray", ', 1)
    with pytest.raises(ModelError, match="tokenizer.json: not valid JSON"):
        read("tokenizer", files | {"tokenizer.json": broken})


def test_a_panic_of_the_tokenizer_is_the_file_s_fault(read):
    files = language_models.tokenizers_and_templates()[0]
    tokenizer = json.loads(files["tokenizer.json"])
    tokenizer["post_processor"]["special_tokens"] = {}
    with pytest.raises(ModelError, match="tokenizer.json: it cannot encode"):
        read("tokenizer", files | {"tokenizer.json": json.dumps(tokenizer).encode()})
