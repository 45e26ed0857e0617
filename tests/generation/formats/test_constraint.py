"""Whatever the logits are, a constrained reply parses and satisfies its schema."""

import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from kernweave.generation.turns import Named, json_constraint, prepare_turn, warm_up
from kernweave.support.errors import InputError
from tests.generation.formats.families import FAMILIES, TOOLS, WEATHER, Model, read, tool

ASK = [{"role": "user", "content": "hi"}]
NESTED = {
    "type": "object",
    "$defs": {"unit": {"enum": ["c", "é f", 3, None]}},
    "properties": {
        "unit": {"$ref": "#/$defs/unit"},
        "same": {"$ref": "#/properties/unit"},
        "places": {"type": "array", "items": WEATHER, "maxItems": 2},
        "note": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 5}, {"type": "null"}]},
    },
    "required": ["note", "unit"],
    "additionalProperties": False,
}
STRICT = [tool("weather", WEATHER, strict=True), tool("nested", NESTED, strict=True), tool("now")]
SCHEMAS = {"weather": WEATHER, "nested": NESTED, "now": {"maxProperties": 0}}


def babbled(model, seed, start="", **options):
    turn = prepare_turn(model.text, ASK, **options)
    _, answer, calls = read(turn, model.babble(turn.constraint, seed, start))
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])
    return answer, [name for name, _ in calls]


def test_required_calls_are_made_and_are_valid(model):
    names = set()
    for seed in range(6):
        answer, called = babbled(model, seed, tools=STRICT, tool_choice="required")
        assert called and not answer
        names.update(called)
    assert len(names) > 1
    assert babbled(model, 0, tools=STRICT, tool_choice=Named("nested")) == ("", ["nested"])


def test_an_answer_has_its_schema_unless_the_model_calls_a_tool(model):
    for seed in range(6):
        answer, called = babbled(model, seed, schema=NESTED, tools=STRICT * (seed % 2))
        assert (called and not answer) or jsonschema.validate(json.loads(answer), NESTED) is None


def test_a_call_that_the_model_begins_is_valid(model):
    # Llama's calls have no opening, so only the key after the name tells them from other JSON.
    head = re.match(r'(?s).*?weather(", "parameters")?', model.family.calls)
    start = model.family.thought + head[0]
    for seed in range(3):
        assert babbled(model, seed, start, tools=STRICT, parallel_calls=False) == ("", ["weather"])


def test_what_the_model_would_write_is_allowed(model):
    family = model.family

    def allows(reply, **options):
        return model.allows(prepare_turn(model.text, ASK, **options).constraint, reply)

    answer = family.thought + family.answer.format('{\n  "city": "a"\n}')
    for options in ({}, {"tool_choice": "required"}, {"schema": WEATHER}):
        assert allows(family.thought + family.calls, tools=TOOLS, **options)
        assert allows(answer, tools=TOOLS, **options) == ("tool_choice" not in options)
        assert not allows(family.calls.replace("3", "30"), tools=TOOLS, **options)
    assert allows(family.calls, tools=TOOLS, parallel_calls=False) != family.is_parallel
    assert allows(answer, schema=WEATHER)
    assert not allows(answer.replace("  ", " " * 50), schema=WEATHER)
    assert not allows(answer.replace("  ", "\n" * 5), schema=WEATHER)
    assert allows("I can write `<tool_call>` and\n{}, or\n[1]", tools=TOOLS) != (
        "<tool_call>" in family.special
    )


@pytest.mark.parametrize("name", ["hermes", "xml", "old mistral"])
def test_a_sentencepiece_vocabulary_is_constrained_too(model_of, name):
    model = model_of(name, "sentencepiece")
    for seed in range(3):
        assert babbled(model, seed, tools=STRICT, tool_choice="required")[1]
        jsonschema.validate(json.loads(babbled(model, seed, schema=NESTED)[0]), NESTED)


@pytest.mark.parametrize("name", ["xml", "llama", "harmony"])
def test_one_of_very_many_tools_is_called(model_of, name):
    model = model_of(name)
    tools = [tool(f"weather_{n}", WEATHER) for n in range(510)] + TOOLS
    turn = prepare_turn(model.text, ASK, tools=tools, tool_choice="required")
    assert model.allows(turn.constraint, model.family.calls)


@pytest.mark.parametrize(
    ("parameters", "arguments", "is_allowed"),
    [
        (WEATHER, '{"city": "Z\\u00fcrich \\ud83d\\ude00"}', True),
        (WEATHER, '{"city": "a", "city": "b"}', False),
        (WEATHER, '{"days": 1}', False),
        ({"type": "object"}, '{"a": [1]}', True),
        ({"properties": {}, "additionalProperties": {}}, '{"a": [1]}', True),
        ({"properties": {}}, '{"a": [1]}', False),
        ({"$ref": "#/$defs/a", "$defs": {"a": WEATHER}}, '{"days": 1, "city": ""}', True),
        ({"anyOf": [WEATHER, {"required": ["a"]}]}, '{"city": ""}', True),
        ({"anyOf": [WEATHER, {"required": ["a"]}]}, "{}", False),
    ],
)
def test_which_arguments_a_tool_takes(model_of, parameters, arguments, is_allowed):
    model = model_of("llama")
    turn = prepare_turn(model.text, ASK, tools=[tool("f", parameters)])
    reply = f'{{\t"name":{" " * 60}"f", "parameters": {arguments}}}'
    assert model.allows(turn.constraint, reply) == is_allowed


def _tagged(kind):
    return {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}


_DEFINITIONS = {"a": _tagged("a"), "b": _tagged("b"), "weather": WEATHER}
_DEFINITIONS |= {str(n): {"type": "integer"} for n in range(100)}
_TO = {name: {"$ref": f"#/$defs/{name}"} for name in _DEFINITIONS}
_NULL = {"type": "null"}


def _holding(schema):
    return {"type": "object", "properties": {"x": schema}, "$defs": _DEFINITIONS}


def _allows_argument(model, schema, value):
    turn = prepare_turn(model.text, ASK, tools=[tool("f", _holding(schema), strict=True)])
    text = json.dumps(value)
    if "<function=" in model.family.calls:
        call = f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>"
    else:
        call = f'{{"name": "f", "arguments": {{"x": {text}}}}}'
    return model.allows(turn.constraint, f"<tool_call>\n{call}\n</tool_call>")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"oneOf": [_TO["a"], _TO["b"]], "discriminator": {}}, {"kind": "b"}, {"kind": "c"}),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, 1),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, 1, None),
        ({"type": "integer", "nullable": True}, None, True),
        ({"type": "array", "items": {"type": "string", "format": "path"}}, ["a"], [1]),
        ({"properties": {x: {"anyOf": [_TO[x], _NULL]} for x in _TO}}, {"7": 1}, {"7": []}),
    ],
)
def test_what_pydantic_zod_and_openapi_write_is_enforced(model_of, schema, good, bad):
    for value in (good, bad):
        for model in map(model_of, ("xml", "hermes")):
            assert _allows_argument(model, schema, value) == (value is good)
        turn = prepare_turn(model.text, ASK, schema=_holding(schema))
        assert model.allows(turn.constraint, json.dumps({"x": value})) == (value is good)


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_the_properties_of_inner_objects_come_in_any_order(model_of, name):
    schema = {"type": "array", "minItems": 1, "items": {"anyOf": [_TO["weather"], _NULL]}}
    good = [{"days": 1, "city": "a"}, None, {"city": "b", "exact": True}]
    for value in (good, [], [{"days": 1}], [{"days": 0, "city": "a"}]):
        assert _allows_argument(model_of(name), schema, value) == (value is good)


def test_json_that_only_starts_like_a_call_is_left_alone(model_of):
    model = model_of("llama")
    for reply in ('{"name": "weather report"}', 'So:\n{"name": "weather", "days": 1}'):
        assert model.allows(prepare_turn(model.text, ASK, tools=TOOLS).constraint, reply)


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"schema": WEATHER}])
def test_a_call_that_ends_the_reasoning_is_enforced(model_of, options):
    model = model_of("xml")
    for days in ("3", "30"):
        reply = "<think>\nHm.\n" + model.family.calls.replace("3", days)
        turn = prepare_turn(model.text, ASK, tools=TOOLS, **options)
        assert model.allows(turn.constraint, reply) == (days == "3")


def test_threads_prepare_turns_at_once(tmp_path):
    model = Model(tmp_path, FAMILIES["xml"])

    def turn(number):
        messages = [{"role": "user", "content": f"<|turn|>{number % 2} " * 500}]
        turn = prepare_turn(model.text, messages, tools=STRICT, tool_choice="required")
        return turn.prompt, model.babble(turn.constraint, number % 2)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(turn, range(8)))
    assert together == [turn(0), turn(1)] * 4


def test_no_call_can_start_if_the_choice_is_none(model_of):
    for name, keeps_tools in [("hermes", True), ("new mistral", True), ("llama", False)]:
        model = model_of(name)
        turn = prepare_turn(model.text, ASK, tools=TOOLS, tool_choice="none")
        assert turn.prompt == prepare_turn(model.text, ASK, tools=TOOLS * keeps_tools).prompt
        assert not keeps_tools or not model.allows(turn.constraint, model.family.calls)


def test_a_continued_message_counts_as_the_start_of_the_reply(model):
    def turn(content, **options):
        messages = [*ASK, {"role": "assistant", "content": content}]
        return prepare_turn(model.text, messages, continues=True, **options)

    first = turn('{"city": "', schema=WEATHER)
    _, rest, _ = read(first, model.babble(first.constraint, 0))
    jsonschema.validate(json.loads('{"city": "' + rest), WEATHER)
    second = turn("Well,", tools=STRICT, tool_choice=Named("now"))
    assert read(second, model.babble(second.constraint, 0))[2] == [("now", {})]
    with pytest.raises(InputError, match="not the start"):
        turn("Well,", schema=WEATHER)


def test_a_plain_completion_is_constrained_and_the_text_still_pickles(model_of):
    model = model_of("llama")
    warm_up(model.text)
    for text in (model.text, pickle.loads(pickle.dumps(model.text))):
        tokens = model.babble(json_constraint(text, NESTED), 0)
        jsonschema.validate(json.loads(model.spelled(tokens)), NESTED)


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/properties/x/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/properties/x/$defs/0", "$defs": links | {str(length): {}}}


def chain_of_bases(length):
    """Its references are all the same text, and each leads to the next definition."""
    links = {n: {"$id": "urn:a" + "/a" * n + "/", "items": {"$ref": "a/"}} for n in range(length)}
    return {"$ref": "urn:a/", "$defs": {str(n): link for n, link in links.items()}}


UNENFORCEABLE = {
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "not": {"not": {"type": "integer"}},
    "format": {"type": "string", "format": "a file's path"},
    "regex|pattern": {"type": "string", "pattern": "^(?!a)"},
    "schemas.invalid": {"$ref": "https://schemas.invalid/a.json"},
    "type": {"type": "dict"},
    "characters": {"enum": ["a" * (1 << 18), [1]], "type": "array"},
    "references": chain(500),
    "patterns": {"type": "array", "prefixItems": [{"pattern": str(n)} for n in range(65)]},
    "patternProperties": {"type": "object", "patternProperties": {f"^{n}$": {} for n in range(33)}},
    "levels": chain_of_bases(200),
    "properties": {"required": [*map(str, range(513))]},
}


@pytest.mark.parametrize("cause", UNENFORCEABLE)
@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_schema_that_cannot_be_enforced_is_refused_only_on_demand(model_of, name, cause):
    model = model_of(name)
    schema = WEATHER | {"properties": WEATHER["properties"] | {"x": UNENFORCEABLE[cause]}}
    for options in ({"schema": schema}, {"tools": [tool("f", schema, strict=True)]}):
        with pytest.raises(InputError, match=f"cannot be enforced.*({cause})"):
            prepare_turn(model.text, ASK, **options)
    for days, is_allowed in [("3", True), ("30", False)]:  # The rest is still enforced.
        turn = prepare_turn(model.text, ASK, tools=[tool("weather", schema), TOOLS[1]])
        assert model.allows(turn.constraint, FAMILIES[name].calls.replace("3", days)) == is_allowed


def test_a_tool_is_accepted_if_its_references_or_parameters_are_too_many_to_follow(model_of):
    model, large = model_of("xml"), {"$defs": {"a": {"enum": [*range(20_000)]}}}
    for count in (500, 3000):
        schema = large | {"properties": dict.fromkeys(map(str, range(count)), _TO["a"])}
        turn = prepare_turn(model.text, ASK, tools=[tool("weather", schema), TOOLS[1]])
        assert model.allows(turn.constraint, model.family.calls)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": Named("rain")}, "'rain'"),
        ({"tools": [tool("a b")]}, r"tools\[0\]: a name"),
        ({"tools": [tool("a"), tool("a", WEATHER)]}, "also named"),
        ({"tools": [tool("a", [1])]}, "parameters"),
        ({"tools": TOOLS * 257}, "the limit is 512"),
        ({"schema": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "the schema is nested"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"variables": {"tools": TOOLS}}, "variable"),
        ({"continues": True}, "assistant"),
    ],
)
def test_a_bad_request_is_refused(model_of, options, cause):
    with pytest.raises(InputError, match=cause):
        prepare_turn(model_of("hermes").text, ASK, **options)
