"""Strings: their operators, and a model's edges."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import kernweave
from kernweave.contract import patterns
from kernweave.driver.options import CompileOptions
from kernweave.driver.pipeline import Compilation
from kernweave.export.c.files import plan_export
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, ModelError, UnsupportedError
from tests.helpers.checks import assert_identical, only, onnxruntime_of
from tests.helpers.classical import check, single, strings
from tests.helpers.nets import Net, graph_of

TEXTS = strings(["a b  c", "", " Über  straße, é ", "one", "x-1,,y-22,", "tab\there abc", " "])
VECTOR = (["n"], object)


def standard(op, *inputs, **attributes):
    return single(op, *inputs or [VECTOR], domain="", **attributes)


def test_strings_are_moved_and_compared_by_compiled_code():
    net = Net()
    x, y = net.input(["n", 2], object), net.input(["m", 1], object)
    known = net.Constant(value_strings=["one", "other"])
    picked = net.Where(net.Equal(x, known), net.Constant(value_string="hit"), y)
    joined = net.Concat(net.Transpose(picked), net.Tile(net.Transpose(x), [1, 2]), axis=1)
    model = net.model(net.Slice(joined, [-1], [0], [1], [-2]), net.Shape(x), x)
    rows = strings([["one", "a"], ["b", "other"], ["", "one"]])
    compiled = check(model, {"x0": rows, "x1": rows[:, :1]})
    broadcast = {"x0": rows, "x1": rows[:1, 1:]}
    assert_identical(compiled.run(broadcast), onnxruntime_of(model)(broadcast))
    assert "script" not in compiled.artifact.manifest


def test_strings_pass_through_a_loop_that_joins_them():
    net, infos = Net(), [onnx.ValueInfoProto(name=name) for name in ("i", "go", "old", "on", "new")]
    for info, code in zip(infos, [7, 9, 8, 9, 8], strict=True):
        info.type.CopyFrom(helper.make_tensor_type_proto(code, [None] if code == 8 else []))
    nodes = [
        helper.make_node("Identity", ["go"], ["on"]),
        helper.make_node("StringConcat", ["old", net.input(*VECTOR)], ["new"]),
    ]
    body = helper.make_graph(nodes, "body", infos[:3], infos[3:])
    model = net.model(net.Loop(net.input([], "int64"), True, "x0", body=body))
    check(model, {"x0": TEXTS, "x1": np.array(3)})


@pytest.mark.parametrize("delimiter", ["", " ", ",", "  "])
@pytest.mark.parametrize("most", [{}, {"maxsplit": 0}, {"maxsplit": 1}], ids=str)
def test_split(delimiter, most):
    model = standard("StringSplit", outputs=2, delimiter=delimiter, **most)
    check(model, TEXTS, TEXTS[1:2], compiled=False)


@pytest.mark.parametrize("case", ["LOWER", "UPPER", "NONE"])
@pytest.mark.parametrize("heeds_case", [0, 1])
def test_normalizer(case, heeds_case):
    how = {"case_change_action": case, "is_case_sensitive": heeds_case, "locale": "C.UTF-8"}
    words = strings(["ONE", "one", "Straße", "ΟΔΟΣ", "", "é"])
    check(standard("StringNormalizer", **how), words, compiled=False)
    model = standard("StringNormalizer", ([1, "n"], object), stopwords=["one", "É"], **how)
    check(model, words[None], words[None, 1:2], compiled=False)


@pytest.mark.parametrize("pattern", [r"\w+", r"[a-z ]+", r"(?i).*ÜBER\s+\pL+.*", r"[[:alpha:]]*$"])
def test_full_match(pattern):
    check(standard("RegexFullMatch", pattern=pattern), TEXTS, compiled=False)


@pytest.mark.parametrize(
    "how",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"[^ ,]+"},
        {"tokenexp": r"a|ab|abc|\d\d?|\pL{2,3}"},
        {"tokenexp": r"\b\w*\b"},
        {"separators": [" +", "[-,]"]},
        {"separators": [""]},
        {"tokenexp": "."},
    ],
    ids=str,
)
def test_tokenizer(how):
    by_character = how in ({"separators": [""]}, {"tokenexp": "."})
    for mark, shortest in ((0, 1), (1, 1 if by_character else 3)):
        how |= {"mark": mark, "mincharnum": shortest, "pad_value": "#"}
        model = single("Tokenizer", (["n", 1], object), domain="com.microsoft", **how)
        check(model, TEXTS[:, None], TEXTS[1:2, None], compiled=False)


def test_a_pattern_takes_linear_time_or_is_refused():
    assert not patterns.compiled("(a+)+b").fullmatch("a" * 10_000)
    with pytest.raises(ModelError, match=r"RegexFullMatch.*not a regular expression"):
        graph_of(standard("RegexFullMatch", pattern=r"(a)\1"))


@pytest.mark.parametrize("positive", [0, 1])
def test_hashes(positive):
    for x in (TEXTS, np.array([0, -1, 2**31 - 1], np.int32)):
        how = {"domain": "com.microsoft", "seed": 42, "positive": positive}
        check(single("MurmurHash3", (["n"], x.dtype), **how), x, compiled=False)


def test_casts():
    reals = [0.1, -0.0, 1e-7, 123456789.0, np.nan, np.inf, -np.inf]
    for x in (
        np.float32(reals),
        np.float64(reals),
        np.array([-(2**63), 5]),
        np.array([True, False]),
    ):
        check(standard("Cast", (["n"], x.dtype), to=TensorProto.STRING), x, compiled=False)
    for code in (TensorProto.INT64, TensorProto.INT8, TensorProto.STRING):
        check(standard("Cast", to=code), strings([" 12", "-3.9", "300"]), compiled=False)
    texts = strings(["1e3", "-INF", "NaN", ".5x", "0x1F", " -0X.8p2", "0xg"])
    compiled = check(standard("Cast", to=TensorProto.FLOAT), texts)
    with pytest.raises(InputError, match=r"Cast.*'abc' is not a number"):
        compiled(x0=["abc"])


def test_a_damaged_image_is_empty():
    from PIL import Image

    pixels, file = np.arange(60, dtype=np.uint8).reshape(4, 5, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    content = np.frombuffer(file.getvalue(), np.uint8)
    graph = graph_of(standard("ImageDecoder", (["n"], "uint8"), pixel_format="BGR"))
    np.testing.assert_array_equal(only(interpret(graph, {"x0": content})), pixels[..., ::-1])
    assert only(interpret(graph, {"x0": content[:45]})).shape == (0, 0, 3)


@pytest.fixture(scope="module")
def greeter():
    net = Net()
    return net.model(net.StringConcat(strings("hello "), net.input(*VECTOR, name="name")))


def test_every_way_to_keep_a_model_keeps_its_strings(greeter, tmp_path):
    model = kernweave.compile(greeter)
    model.save(tmp_path / "model.kw")
    assert [(x.dtype, x.shape) for x in (*model.inputs, *model.outputs)] == [(object, ("n",))] * 2
    for kept in (kernweave.load(tmp_path / "model.kw"), pickle.loads(pickle.dumps(model))):
        assert only(kept(name=["you"])).tolist() == ["hello you"]
    session = pickle.loads(pickle.dumps(kernweave.InferenceSession(greeter)))
    assert session.get_inputs()[0].type == "tensor(string)"
    assert session.run(None, {"name": np.array(["you"])})[0].tolist() == ["hello you"]


def test_what_counts_as_a_string(greeter):
    model = kernweave.compile(greeter)
    for given in (["é"], np.array(["é"]), np.array(["é".encode()]), np.array(["é"], "T")):
        assert only(model(name=given)).tolist() == ["hello é"]
    assert only(model(name=strings([np.nan, 1, True]))).tolist() == [
        "hello nan",
        "hello 1",
        "hello True",
    ]
    assert only(model(name=[])).shape == (0,)
    with pytest.raises(InputError, match="'name' must hold strings, but is int64"):
        model(name=np.array([1]))
    with pytest.raises(InputError, match="missing input 'name'"):
        model()


@pytest.mark.parametrize("has_rank", [True, False])
def test_a_list_keeps_its_strings_whole(has_rank):
    model = standard("Identity")
    if not has_rank:
        model.graph.input[0].type.tensor_type.ClearField("shape")
    compiled = kernweave.compile(model)
    assert only(compiled(x0=["a\0", "é".encode(), 1.5])).tolist() == ["a\0", "é", "1.5"]
    for wrong in ([1, 2], [["a"], ["b", "c"]]):
        with pytest.raises(InputError, match="'x0'"):
            compiled(x0=wrong)


def test_concurrent_calls_keep_their_strings_apart(greeter):
    model, names = kernweave.compile(greeter), [[f"{n}.{m}" for m in range(99)] for n in range(64)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda x: only(model(name=x)).tolist(), names))
    assert replies == [[f"hello {name}" for name in own] for own in names]


def test_an_export_to_c_is_refused(greeter):
    compilation = Compilation(open_model_file(locate(greeter)), CompileOptions())
    with pytest.raises(UnsupportedError, match=r"cannot export m to C: 'name' holds strings"):
        plan_export(compilation, "m")


def test_no_operator_takes_a_string_for_a_number():
    net = Net()
    x = net.input(*VECTOR)
    wrong = net.Add(x, x), net.Unique(x), net.Concat(x, [1], axis=0), net.Gather([1, 2], x)
    with pytest.raises(UnsupportedError) as refused:
        graph_of(net.model(*wrong))
    for reason in (
        "Add with strings",
        "Unique with strings",
        "Concat with both",
        "Gather with both",
    ):
        assert reason in str(refused.value)
