"""OpenAI's own client drives the server."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest

from tests.serving.conftest import CITY, HI
from tests.serving.scripted_model import (
    ARGUMENTS,
    CALLING,
    GREETING,
    NUMBERS,
    THINKING,
    THOUGHT,
    WIDTH,
    logits_table,
)

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "clock")
]


@pytest.fixture(scope="module")
def client(server):
    # With strict validation, the client checks each response against the API's types.
    options = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def chat(client, request):
    """Returns a completion, which the client itself puts together if it is streamed."""

    def ask(messages=HI, **options):
        options |= {"model": "/etc/any/name", "messages": messages}
        if not request.param:
            return client.chat.completions.create(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in client.chat.completions.create(**options, stream=True, stream_options=usage):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def test_a_reply_comes_with_its_usage(chat):
    completion = chat(user="u", metadata={"a": "b"}, store=False, extra_body={"new_field": 1})
    (choice,), usage = completion.choices, completion.usage
    assert (choice.message.role, choice.message.content) == ("assistant", GREETING)
    assert (choice.finish_reason, completion.model) == ("stop", "owner/scripted")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (21, 5, 26)
    assert chat().usage.prompt_tokens_details.cached_tokens in (20, 21)


def test_a_tool_is_called_and_its_result_is_read(chat, server):
    (choice,) = chat(tools=TOOLS, **CALLING).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == ARGUMENTS and not choice.message.content
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "7 C"}]}
    (choice,) = chat([*HI, choice.message, result], tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", GREETING)
    assert (
        '{"city": "Oslo"}}\n</tool_call><|im_end|>\n<|im_start|>tool\n7 C<|im_end|>'
        in server.last_prompt()
    )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "clock"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
    ],
)
def test_a_chosen_tool_is_called(chat, choice):
    completion = chat(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, max_tokens=300)
    (call,) = completion.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("clock", "Oslo")


def test_a_call_that_is_cut_short_ends_for_its_length_and_can_be_sent_back(chat):
    (choice,) = chat(tools=TOOLS, max_completion_tokens=2, **CALLING).choices
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments == '{"ci'
    assert chat([*HI, choice.message, *HI], tools=TOOLS).choices[0].message.content == GREETING


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"a": 1, "b": "cu', '{"a": 1, "b": "cu"}'), ("", "{}"), ("null", "{}"), ("{'a': 1}", "{}")],
)
def test_no_call_or_result_makes_a_history_unusable(server, arguments, shown):
    call = {"id": "1", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": IMAGE[0]["content"]}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, result]
    assert server.ask("/v1/chat/completions", {"messages": messages}).status == 200
    assert f'"arguments": {shown}}}' in server.last_prompt()
    assert "tool\n[An image or a file is left out" in server.last_prompt()


def test_a_schema_is_enforced(client):
    class Verdict(pydantic.BaseModel):
        is_sunny: bool

    options = {"model": "", "messages": HI, "max_tokens": 300, "response_format": Verdict}
    assert isinstance(client.chat.completions.parse(**options).choices[0].message.parsed, Verdict)


def test_reasoning_is_kept_apart(chat, server):
    message = chat(**THINKING).choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, GREETING)
    switch = {"chat_template_kwargs": {"enable_thinking": False, "unheard_of": 1}}
    nested = [{"reasoning": x} for x in ({"effort": "none"}, {"enabled": False})]
    for fields in ({"reasoning_effort": "none"}, switch, *nested):
        chat(extra_body=fields)
        assert server.last_prompt().endswith("<think></think>\n")


def test_a_trailing_assistant_message_is_continued(chat):
    messages = [*HI, {"role": "assistant", "content": "It goes abc"}]
    (choice,) = chat(messages, max_tokens=3).choices
    assert (choice.message.content, choice.finish_reason) == ("def", "length")
    anew = chat(messages, extra_body={"continue_final_message": False})
    assert anew.choices[0].message.content == GREETING


def test_a_stop_string_ends_the_reply(chat):
    (choice,) = chat(stop="ou a").choices
    assert (choice.message.content, choice.finish_reason) == ("Grüß y", "stop")


def logprobs_after(token):
    row = logits_table()[token].astype(np.float64)
    return row - np.log(np.exp(row).sum())


def test_a_chat_gives_log_probabilities(chat):
    content = chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert bytes(byte for x in content for byte in x.bytes).decode() == GREETING
    expected = np.sort(logprobs_after(NUMBERS["Ċ"]))[:-4:-1]
    np.testing.assert_allclose([x.logprob for x in content[0].top_logprobs], expected, atol=1e-4)
    assert (content[0].token, content[2].token) == (r"bytes:\x47\x72\xc3", " you")


def test_choices_differ_and_a_seed_repeats_them(chat):
    def texts(seed):
        completion = chat(n=3, temperature=50, seed=seed, max_tokens=8, extra_body={"top_k": 0})
        assert [x.index for x in completion.choices] == [0, 1, 2]
        assert completion.usage.prompt_tokens == 21
        return [x.message.content for x in completion.choices]

    assert len({*texts(-5)}) == 3 and texts(-5) == texts(-5) and texts(-1) != texts(-1)


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("a", ["bcd"]),
        ([NUMBERS["x"]], ["yza"]),
        (["a", "k"], ["bcd", "lmn"]),
        ([[NUMBERS["a"]], [NUMBERS["b"]]], ["bcd", "cde"]),
    ],
)
def test_prompts_are_completed(client, prompt, texts):
    completion = client.completions.create(model="", prompt=prompt, n=2, max_tokens=3)
    assert [x.text for x in completion.choices] == [x for x in texts for _ in range(2)]
    assert completion.usage.total_tokens == 7 * len(texts)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("most", [0, 2])
def test_an_echo_scores_the_prompt(server, stream, most):
    body = {"prompt": "é ac", "echo": True, "logprobs": 1, "max_tokens": most, "stream": stream}
    text = server.ask("/v1/completions", body).text
    chunks = [x[6:] for x in text.split("\n\n")[:-2]] if stream else [text]
    choices = [json.loads(x)["choices"][0] for x in chunks]

    def joined(name):
        return [x for choice in choices if choice["logprobs"] for x in choice["logprobs"][name]]

    assert "".join(x["text"] for x in choices) == "é acde"[: 4 + most]
    assert joined("text_offset") == [0, 0, 1, 2, 3, 4, 5][: 5 + most]
    assert joined("tokens")[4] == "c" and [*joined("top_logprobs")[4]] == ["b", "c"]
    first, *_, of_c = joined("token_logprobs")[:5]
    assert first is None and of_c == pytest.approx(logprobs_after(NUMBERS["a"])[NUMBERS["c"]])


def test_a_completion_scores_its_stop_token(server):
    """lm-evaluation-harness asks for one token, and drops the last score as that token's."""
    prompt = [NUMBERS[x] for x in ("Ġyou", "Ġall!")]
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1}
    (choice,) = server.ask("/v1/completions", body).json["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" you all!", "stop")
    assert choice["logprobs"]["tokens"] == [" you", " all!", "<|im_end|>"]


def test_a_long_prompt_is_scored(server):
    body = {"prompt": "ab" * 150, "echo": True, "logprobs": 20, "max_tokens": 0}
    scores = server.ask("/v1/completions", body).json["choices"][0]["logprobs"]["token_logprobs"]
    expected = logprobs_after(NUMBERS["b"])[NUMBERS["a"]]
    assert len(scores) == 300 and scores[2::2] == pytest.approx([expected] * 149, abs=1e-3)


def test_a_generated_special_token_takes_no_room_in_the_text(server):
    body = {"prompt": "<|im_start|>a", "echo": True, "logprobs": 0, "max_tokens": 2}
    body["logit_bias"] = {NUMBERS["<|im_start|>"]: 99}
    (choice,) = server.ask("/v1/completions", body).json["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (body["prompt"], [0, 12, 13, 13])


def test_the_spellings_of_other_servers_are_taken(server):
    def usage(**fields):
        return server.ask("/v1/completions", {"prompt": "\n", **fields}).json["usage"]

    assert usage(n_predict=9, ignore_eos=True)["completion_tokens"] == 9
    assert usage(max_tokens=-1, top_k=-1, top_p=0, min_p=0.05, stop=None)["completion_tokens"] == 5
    for fields in ({"repeat_penalty": 1000}, {"logit_bias": [[NUMBERS["b"], False]]}):
        body = {"prompt": "ba", "max_tokens": 1, **fields}
        assert server.ask("/v1/completions", body).json["choices"][0]["text"] != "b"


def test_a_reply_without_a_limit_ends_with_the_context(client):
    completion = client.completions.create(model="", prompt="a" * 1990)
    assert (completion.choices[0].finish_reason, completion.usage.total_tokens) == ("length", 2000)


def test_requests_at_once_get_their_own_replies(client):
    def complete(letter):
        return client.completions.create(model="", prompt=letter, max_tokens=52).choices[0].text

    alphabets = "abcdefghijklmnopqrstuvwxyz" * 3
    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(complete, "abcdef")] == [alphabets[n + 1 : n + 53] for n in range(6)]


def test_the_model_is_listed(client):
    assert [x.id for x in client.models.list()] == ["owner/scripted"]
    assert client.models.retrieve("owner/scripted").max_model_len == 2000
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_a_long_prompt_gets_the_error_that_agents_look_for(chat):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2000") as caught:
        chat([{"role": "user", "content": "x" * 2000}])
    assert caught.value.code == "context_length_exceeded"


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": IMAGE}, "messages.0.content.0: 'image_url' is not supported"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages.0: Input should be an object"),
        ({"logit_bias": [[n, False] for n in range(WIDTH)]}, "no token may come next"),
        ({"messages": [{"role": "user", "content": "fail"}]}, "no failures, please"),
        ({"modalities": ["text", "audio"]}, "'modalities' is not supported"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"grammar": "root ::= 'a'"}, "grammar"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "'custom' is not supported"),
        ({"tool_choice": "required"}, "tool"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"json_schema": {"type": "nothing"}}, "schema"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"n": 9}, "the limit is 8"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": "a" * 257}, "at most 256"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [10**30]}, "token"),
        ({"prompt": []}, "token"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, fields, named):
    path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
    response = server.ask(path, {"messages": HI, **fields})
    assert response.status == 400 and named in response.json["error"]["message"]
    assert response.json["error"].keys() == {"message", "type", "param", "code"}
