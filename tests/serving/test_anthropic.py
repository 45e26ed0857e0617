"""Anthropic's own client drives the server."""

import json

import pytest

from tests.serving.conftest import CITY, HI
from tests.serving.scripted_model import ARGUMENTS, CALLING, GREETING, NUMBERS, THINKING, THOUGHT

anthropic = pytest.importorskip("anthropic")

TOOLS = [{"name": "weather", "description": "Looks outside.", "input_schema": CITY}]


@pytest.fixture(scope="module")
def client(server):
    options = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **options) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(client, request):
    def ask(messages=HI, **options):
        options = {"model": "any", "messages": messages, "max_tokens": 300, **options}
        if not request.param:
            return client.messages.create(**options)
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def test_the_input_tokens_leave_out_the_cached_ones(ask, client):
    ask()
    message = ask(metadata={"user_id": "u"}, extra_body={"context_management": {"edits": []}})
    assert ([x.text for x in message.content], message.stop_reason) == ([GREETING], "end_turn")
    usage, count = message.usage, client.messages.count_tokens(model="", messages=HI).input_tokens
    assert usage.input_tokens <= 1 and usage.input_tokens + usage.cache_read_input_tokens == count
    assert (count, usage.output_tokens) == (24, 5)


def test_a_tool_is_called_and_its_result_is_read(ask, server):
    message = ask(tools=TOOLS, extra_body=CALLING)
    (use,) = message.content
    assert (message.stop_reason, use.name, use.input) == ("tool_use", "weather", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "no map", "is_error": True}
    turns = [{"role": "assistant", "content": message.content}]
    turns += [{"role": "user", "content": [result]}, {"role": "user", "content": "Well?"}]
    assert ask(HI + turns, tools=TOOLS).content[0].text == GREETING
    expected = '"Oslo"}}\n</tool_call><|im_end|>\n<|im_start|>tool\nError: no map<|im_end|>\n'
    assert expected + "<|im_start|>user\nWell?" in server.last_prompt()


def test_the_clients_tool_runner_gets_through_a_call_and_its_result(client, server):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        return f"7 C in {city}"

    options = {"model": "any", "messages": HI, "max_tokens": 300, "extra_body": CALLING}
    runner = client.beta.messages.tool_runner(**options, tools=[weather], max_iterations=2)
    assert [message.stop_reason for message in runner] == ["tool_use"] * 2
    assert "user\nHi" in server.last_prompt() and "tool\n7 C in Oslo" in server.last_prompt()


def test_a_tools_result_is_read_whatever_it_holds(server):
    text = [{"type": "text", "text": "Rain"}]
    content = [
        {"type": "tool_reference", "tool_name": "weather"},
        {"type": "search_result", "title": "Today", "source": "the radio", "content": text},
        {"type": "document", "source": {"type": "text", "data": "Wind"}},
        {"type": "document", "source": {"type": "base64", "data": ""}},
        {"type": "image", "source": {"type": "base64", "data": ""}},
    ]
    body = user({"type": "tool_result", "tool_use_id": "1", "content": content})
    assert server.ask("/v1/messages", body | {"max_tokens": 1}).status == 200
    assert "weather\nToday\nthe radio\nRain\nWind\n[An image" in server.last_prompt()
    assert server.last_prompt().count("is left out") == 2


def test_a_system_message_can_last_for_one_turn(server):
    old, new = ({"role": "system", "content": x, "clear_at": "next_user_message"} for x in "%#")
    messages = [*HI, old, {"role": "assistant", "content": "Yes"}, *HI, new]
    server.ask("/v1/messages", {"messages": messages, "max_tokens": 1})
    assert "#" in server.last_prompt() and "%" not in server.last_prompt()


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_required_tool_is_called(ask, choice):
    message = ask(tools=TOOLS, tool_choice={**choice, "disable_parallel_tool_use": True})
    assert [(x.name, x.input) for x in message.content] == [("weather", ARGUMENTS)]


def test_a_call_that_is_cut_short_says_so(ask):
    assert ask(tools=TOOLS, max_tokens=2, extra_body=CALLING).stop_reason == "max_tokens"


def test_thinking_has_a_block_of_its_own(ask, server):
    config = {"type": "enabled", "budget_tokens": 1024}
    thinking, text = content = ask(thinking=config, extra_body=THINKING).content
    assert (thinking.thinking, text.text) == (THOUGHT, GREETING) and thinking.signature
    ask([*HI, {"role": "assistant", "content": content}, *HI])
    assert f"<think>{THOUGHT}</think>{GREETING}" in server.last_prompt()
    assert server.last_prompt().endswith("<think></think>\n")
    hidden = ask(thinking={"type": "adaptive", "display": "omitted"}, extra_body=THINKING)
    assert (hidden.content[0].thinking, hidden.content[1].text) == ("", GREETING)


def test_the_output_format_is_enforced(ask):
    message = ask(output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert json.loads(message.content[0].text) == ARGUMENTS


def test_each_stop_reason_is_given(ask):
    begun = [*HI, {"role": "assistant", "content": "abc"}]
    message = ask(begun, stop_sequences=["zzz", "gh"])
    assert (message.content[0].text, message.stop_sequence) == ("def", "gh")
    assert message.stop_reason == "stop_sequence"
    message = ask(begun, max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert ask(begun, system="x" * 1900).stop_reason == "model_context_window_exceeded"


def test_a_stop_string_may_spell_a_special_token(ask):
    bias = {"logit_bias": {NUMBERS["<|im_start|>"]: 15}}
    message = ask(stop_sequences=["<|im_start|>"], extra_body=bias)
    assert (message.stop_sequence, message.usage.output_tokens) == ("<|im_start|>", 1)


def test_a_header_in_the_system_prompt_does_not_defeat_the_cache(ask, server):
    header = "x-anthropic-billing-header: cc_version=2.1.e5; cch=a5145;"
    block = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    ask(system=[{"type": "text", "text": header}, block])
    assert server.last_prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_the_events_come_in_order(server):
    body = {"messages": HI, "max_tokens": 9, "stream": True, "thinking": {"type": "adaptive"}}
    lines = server.ask("/v1/messages?beta=true", body | THINKING).text.splitlines()
    names = [x.removeprefix("event: ") for x in lines if x.startswith("event: ")]
    assert names == [json.loads(x[6:])["type"] for x in lines if x.startswith("data: ")]
    block = ["content_block_start", "content_block_stop"]
    expected = ["message_start", *block, *block, "message_delta", "message_stop"]
    assert [name for name in names if name != "content_block_delta"] == expected


def test_the_model_is_listed(client):
    assert [x.id for x in client.models.list()] == ["owner/scripted"]
    assert client.models.retrieve("owner/scripted").max_input_tokens == 2000
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.models.retrieve("other")
    assert caught.value.body["error"]["type"] == "not_found_error"


def test_a_long_prompt_gets_the_error_that_agents_look_for(ask):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 2022 tokens > 2000"):
        ask([{"role": "user", "content": "x" * 2000}])


def user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (user({"type": "image"}), "'image' is not supported"),
        (user({"type": "document", "source": {"type": "base64"}}), "'base64' is not supported"),
        (user({"type": "tool_use", "id": "", "name": "", "input": {}}), "cannot hold a tool_use"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305' is"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"max_tokens": None}, "max_tokens"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, fields, named):
    response = server.ask("/v1/messages", {"messages": HI, "max_tokens": 1, **fields})
    assert (response.status, response.json["type"]) == (400, "error")
    error = response.json["error"]
    assert error["type"] == "invalid_request_error" and named in error["message"]
