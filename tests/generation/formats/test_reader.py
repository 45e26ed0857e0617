"""A reply is split into reasoning, answer and calls in each family's format."""

import json
from itertools import pairwise

import numpy as np
import pytest

from kernweave.generation.turns import prepare_turn
from tests.generation.formats.families import (
    ARGUMENTS,
    FAMILIES,
    TOOLS,
    Model,
    gathered,
    read,
    tool,
)

ASK = [{"role": "user", "content": "hi"}]
CALLS = [("weather", ARGUMENTS), ("weather_now", {})]


def reading(model, reply, tools=TOOLS, messages=ASK, **options):
    return read(prepare_turn(model.text, messages, tools=tools, **options), model.tokens(reply))


def test_calls_and_reasoning_are_read_however_the_tokens_arrive(model):
    family, random = model.family, np.random.default_rng(0)
    want = ("Hm." * bool(family.thought), "", CALLS[: 1 + family.is_parallel])
    tokens = model.tokens(family.thought + family.calls)
    for share in (0, 0.2, 0.5, 1):
        cuts = [0, *np.flatnonzero(random.random(len(tokens)) < share), len(tokens)]
        reader = prepare_turn(model.text, ASK, tools=TOOLS).reader
        parts = [x for a, b in pairwise(cuts) for x in reader(tokens[a:b], False)]
        streamed = sum(kind == "arguments" for kind, _ in parts)
        reasoning, answer, calls = gathered(parts + reader([], True))
        assert (reasoning, answer, [(name, json.loads(x)) for name, x in calls]) == want
    assert streamed > 10


def test_an_answer_is_kept_apart_from_the_reasoning(model):
    answer, family = '  {"name": "Bo"}\n[1] a <think> b\n', model.family
    for tools in ([], TOOLS):
        got = reading(model, family.thought + family.answer.format(answer), tools)
        assert got == ("Hm." * bool(family.thought), answer, [])


def test_markup_stays_text_without_tools_and_for_a_tool_that_does_not_exist(model):
    calls = model.family.calls
    assert reading(model, calls, []) == ("", calls, [])
    assert reading(model, calls, tool_choice="none") == ("", calls, [])
    assert reading(model, calls, [tool("weathe")]) == ("", calls, [])


def test_a_reply_that_is_cut_anywhere_loses_no_text_and_invents_no_arguments(model):
    tokens, whole = model.tokens(model.family.calls), json.dumps(ARGUMENTS, ensure_ascii=False)
    for count in range(0, len(tokens), 3):
        reader = prepare_turn(model.text, ASK, tools=TOOLS).reader
        _, answer, calls = gathered(reader(tokens[:count], True))
        if not calls:
            assert answer == model.spelled(tokens[:count])
        elif not model.family.calls.count("<parameter"):
            assert whole.startswith(calls[0][1].rstrip("\ufffd"))
        elif calls[0][1].endswith("}") and calls[0][1].count('"') % 2:
            assert json.loads(calls[0][1]) == ARGUMENTS


@pytest.mark.parametrize(
    ("name", "reply", "answer"),
    [
        (
            "hermes",
            'Yes.\n<tool_call>{ "name" : "weather_now","arguments":{}}</tool_call>\n',
            "Yes.",
        ),
        ("xml", "Yes.\n<function=weather_now>\n</function>", "Yes.\n"),
        (
            "llama",
            '<|python_tag|>{"type": "function", "name": "weather_now", "parameters": {}}',
            "",
        ),
        (
            "old mistral",
            '[TOOL_CALLS] [{"name": "weather_now", "arguments": {}, "id": "abcDEF123"}]',
            "",
        ),
        ("new mistral", "Yes.[TOOL_CALLS]weather_now[CALL_ID]abcDEF123[ARGS]{}", "Yes."),
        ("llama", '{"name": "weather_now", "arguments": {}}', ""),
        ("phi", '<|tool_call|>{"name": "weather_now", "arguments": {}}<|/tool_call|>', ""),
        ("harmony", " to=functions.weather_now<|channel|>analysis code<|message|>{}", ""),
        ("phi", 'functools[{"name": "weather_now", "arguments": {}}]', ""),
        (
            "harmony",
            "<|channel|>commentary<|message|>Yes.<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.weather_now <|constrain|>json<|message|>{}",
            "Yes.",
        ),
    ],
)
def test_the_other_ways_in_which_models_write_calls(model_of, name, reply, answer):
    model = model_of(name)
    assert reading(model, reply) == ("", answer, [("weather_now", {})])
    assert model.allows(prepare_turn(model.text, ASK, tools=TOOLS).constraint, reply)


@pytest.mark.parametrize(
    ("name", "opening", "thought"),
    [
        ("xml", "<think>\n", "Use <tool_call>\n<function=weather>\n"),
        ("new mistral", "[THINK]", "Hm."),
    ],
)
def test_a_call_ends_reasoning_that_is_not_closed(model_of, name, opening, thought):
    model = model_of(name)
    assert reading(model, f"{opening}{thought}{model.family.calls}") == (thought.strip(), "", CALLS)


def test_harmony_headers_of_other_forms_do_not_reach_the_answer(model_of):
    reply = "<|channel|>commentary<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    reply += "<|channel|>final <|constrain|>JSON<|message|>1"
    assert reading(model_of("harmony"), reply) == ("Hm.", "1", [])


def test_either_phrase_of_granite_3_2_ends_its_reasoning(tmp_path):
    family = FAMILIES["llama"]
    template = "{# Here is my thought process: #}" + family.template
    model = Model(tmp_path, family._replace(template=template))
    for verb in (" is", "'s"):
        start = f"Here{verb} my thought process:\nHm.\n\nHere{verb} my response:\n"
        assert reading(model, start + "1") == ("Hm.", "1", [])
        for answer in "1a":
            turn = prepare_turn(model.text, ASK, schema={"type": "integer"})
            assert model.allows(turn.constraint, start + answer) == (answer == "1")


def test_text_that_only_spells_a_special_token_is_no_marker(model_of):
    model, reply = model_of("new mistral"), "[TOOL_CALLS]weather_now[ARGS]{}"
    letters = [token for letter in reply for token in model.tokens(letter)]
    assert read(prepare_turn(model.text, ASK, tools=TOOLS), letters) == ("", reply, [])


@pytest.mark.parametrize(
    ("schema", "text", "want"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "\n  </parameter>\n", "\n  </parameter>\n"),
        ({"type": "string"}, "", ""),
        ({"type": "number"}, "12", 12),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/list"}, '[{"a": false}]', [{"a": False}]),
        ({}, "NaN", "NaN"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_value_in_a_tag_gets_the_type_of_its_parameter(model_of, schema, text, want):
    tools = [tool("f", {"properties": {"x": schema}, "$defs": {"list": {"type": "array"}}})]
    reply = (
        f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    model = model_of("xml")
    assert reading(model, reply, tools) == ("", "", [("f", {"x": want})])
    assert model.allows(prepare_turn(model.text, ASK, tools=tools).constraint, reply)


def test_a_template_may_open_or_close_the_reasoning(tmp_path):
    ending = "{{ '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}"
    family = FAMILIES["hermes"]
    model = Model(tmp_path, family._replace(template=family.template + ending))
    for thinks, want in [(True, ("a", "1", [])), (False, ("", "a\n</think>\n\n1", []))]:
        variables = {"enable_thinking": thinks}
        assert reading(model, "a\n</think>\n\n1", variables=variables) == want
        turn = prepare_turn(model.text, ASK, variables=variables, schema={"type": "integer"})
        assert model.allows(turn.constraint, "a\n</think>\n\n1") == thinks


def test_a_continued_message_gives_only_what_is_new(model):
    def continued(reply, **message):
        messages = [*ASK, {"role": "assistant", "content": "", **message}]
        return reading(model, reply, messages=messages, continues=True)

    assert continued(" is <think> ", content="It ") == ("", " is <think> ", [])
    if thought := model.family.thought:
        rest = thought[thought.index("m.") :] + model.family.answer.format("b")
        assert continued(rest, reasoning_content="H") == ("m.", "b", [])


def test_a_call_that_the_continued_message_has_begun_is_given_whole(model_of):
    model = model_of("hermes")
    start, middle, rest = model.family.calls.partition('"days"')
    messages = [*ASK, {"role": "assistant", "content": f"Yes.\n{start}{middle}"}]
    assert reading(model, rest, messages=messages, continues=True) == ("", "", CALLS)
    for reply, is_allowed in [(rest, True), (rest.replace("3", '"3"'), False)]:
        turn = prepare_turn(model.text, messages, tools=TOOLS, continues=True)
        assert model.allows(turn.constraint, reply) == is_allowed
