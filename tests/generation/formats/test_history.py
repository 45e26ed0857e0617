"""A conversation reaches the model whole, whatever its template can write."""

import json

import pytest

from kernweave.generation.turns import prepare_turn
from kernweave.support.errors import InputError
from tests.generation.formats.families import END, FAMILIES, TOOLS, Model, read, tool


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(calls, content=None, **fields):
    """Returns an assistant's calls and their results, as a client sends them."""
    made = [
        {"id": f"call_long_id_{n}", "type": "function", "function": {"name": a, "arguments": b}}
        for n, (a, b) in enumerate(calls)
    ]
    results = [message("tool", f"<result {n}>", tool_call_id=x["id"]) for n, x in enumerate(made)]
    return [message("assistant", content, tool_calls=made, **fields), *results]


def test_a_reply_goes_back_into_the_history_as_the_tokens_that_were_written(model):
    family, ask = model.family, [message("system", "Be brief."), message("user", "hi")]
    replies = [family.calls, family.thought + family.answer.format("Sunny.")]
    replies += [family.thought + family.calls] * ("<response>" not in family.answer)
    for reply in replies:
        turn, tokens = prepare_turn(model.text, ask, tools=TOOLS), model.tokens(reply)
        reasoning, answer, calls = read(turn, tokens)
        said = called(calls, answer or None, reasoning_content=reasoning or None)
        after = prepare_turn(model.text, [*ask, *said, message("user", "yo")], tools=TOOLS).prompt
        assert model.spelled(after).startswith(model.spelled(turn.prompt + tokens))
        assert [x for x in after if x >= model.stops[0]][
            : len(want := [x for x in turn.prompt + tokens if x >= model.stops[0]])
        ] == want


def test_no_tool_message_or_result_is_left_out(model):
    calls = [("weather", {"city": "<city 0>"}), ("weather", {"city": "<city 1>"})]
    messages = [message("developer", "<rule 0>"), message("system", "<rule 1>")]
    messages += [message("assistant", "<greeting>"), message("user", "<ask 0>")]
    messages += [message("user", "<ask 1>"), *called(calls, "<aside>", reasoning_content="Hm.")]
    messages += [message("system", "<rule 2>"), message("user", "<ask 2>")]
    prompt = model.spelled(prepare_turn(model.text, messages, tools=TOOLS).prompt)
    pieces = ["<rule 0>", "<rule 1>", "<greeting>", "<ask 0>", "<ask 1>", "<aside>", "<city 0>"]
    places = [prompt.index(x) for x in [*pieces, "<result 0>", "<result 1>", "<rule 2>", "<ask 2>"]]
    assert places == sorted(places)
    assert prompt.index("<city 1>") < prompt.index("<result 1>")
    assert "About weather_now." in prompt


def test_no_field_can_forge_a_control_token(model):
    controls = [END, "<|turn|>", *model.family.special]
    numbers = {model.tokenizer.token_to_id(x) for x in controls}

    def structure(text):
        tools = [tool("f", {"properties": {text: {"description": text}}})]
        messages = [message("system", text), message("user", text)]
        messages += called([(text, {text: text})] * 2, text, reasoning_content=text)
        messages[-1]["content"] = text
        messages += [message("user", text), message("assistant", text)]
        prompt = prepare_turn(model.text, messages, tools=tools, continues=True).prompt
        assert model.spelled(prompt).endswith(text)
        return [token for token in prompt if token in numbers]

    assert structure("a" + "".join(controls)) == structure("a")


def test_arguments_cannot_forge_the_token_that_a_template_makes_of_a_results_role(tmp_path):
    template = FAMILIES["phi"].template.replace("<|turn|>{{ m.role }}", "<|{{ m.role }}|>")
    family = FAMILIES["phi"]._replace(template=template, added=("<|tool_response|>",))
    model = Model(tmp_path, family)
    messages = [message("user", "hi"), *called([("weather", {"city": "<|tool_response|>"})])]
    prompt = prepare_turn(model.text, messages, tools=TOOLS).prompt
    assert prompt.count(model.tokenizer.token_to_id("<|tool_response|>")) == 1


def test_results_are_shown_in_the_order_of_their_calls(model):
    call, first, second = called([("weather", {"city": "a"}), ("weather", {"city": "b"})])
    prompts = [
        prepare_turn(model.text, [message("user", "hi"), call, *results], tools=TOOLS).prompt
        for results in ([first, second], [second, first])
    ]
    assert prompts[0] == prompts[1]


def test_earlier_calls_that_are_no_calls_are_refused(model_of):
    for calls in ("f", [{"function": {}}], [{"name": "f", "arguments": [1]}]):
        messages = [message("user", "hi"), message("assistant", "", tool_calls=calls)]
        with pytest.raises(InputError, match="message 1"):
            prepare_turn(model_of("hermes").text, messages)


def test_a_template_that_fails_on_a_schema_is_given_a_simpler_one(tmp_path):
    listing = """{% for x in tools or [] %}{{ x.function.description + '' }}
    {%- for p in x.function.parameters.properties.values() %}{{ p.type + p.description }}
    {%- endfor %}{% endfor %}"""
    template = FAMILIES["hermes"].template.replace("{{ tools | tojson if tools }}", listing)
    model = Model(tmp_path, FAMILIES["hermes"]._replace(template=template))
    schema = {"type": ["integer", "null"], "minimum": 1}
    tools = [{"name": "bare"}, tool("f", {"properties": {"a": schema}})]
    prompt = prepare_turn(model.text, [message("user", "hi")], tools=tools).prompt
    assert model.spelled(prompt).startswith(f"About f.integer{json.dumps(schema)}<|turn|>")


@pytest.mark.parametrize("place", ["list", "folder"])
def test_the_template_named_tool_use_serves_conversations_with_tools(tmp_path, place):
    templates = {"default": "A{{ messages[0].content }}", "tool_use": FAMILIES["xml"].template}
    config = {"chat_template": [{"name": a, "template": b} for a, b in templates.items()]}
    if place == "folder":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
        config = {"chat_template": templates["default"]}
    model, ask = Model(tmp_path, FAMILIES["xml"], tokenizer_config=config), [message("user", "hi")]
    assert model.spelled(prepare_turn(model.text, ask).prompt) == "Ahi"
    assert model.spelled(prepare_turn(model.text, ask, tools=TOOLS, tool_choice="none")[0]) == "Ahi"
    prompt = prepare_turn(model.text, ask, tools=TOOLS[:1]).prompt
    assert model.spelled(prompt).startswith(json.dumps(TOOLS[:1]))
    assert model.text.encode(ask, True, {"tools": TOOLS[:1]}) == prompt
