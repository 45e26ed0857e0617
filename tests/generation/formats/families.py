"""Small templates in each family's format, with a reply as such a model writes it."""

import json
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken

from tests.helpers.tokenizer_files import save_tokenizer, special, text_of

END = "<|end_of_turn|>"
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
    },
    "required": ["city"],
    "additionalProperties": False,
}
ARGUMENTS = {"days": 3, "city": 'Zü"rich}\n[12]', "exact": True}  # not in the schema's order
_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)


def tool(name, parameters=None, **more):
    function = {"name": name, "description": f"About {name}.", "parameters": parameters, **more}
    return {"type": "function", "function": function}


TOOLS = [tool("weather", WEATHER), tool("weather_now")]


class Family(NamedTuple):
    """`calls` is the reply that calls weather with ARGUMENTS, and weather_now if `is_parallel`."""

    template: str
    special: list
    calls: str
    added: tuple = ()
    is_parallel: bool = True
    thought: str = ""  # the reasoning "Hm."
    answer: str = "{}"  # how an answer follows that


def _turns(calls="", listing="{{ tools | tojson if tools }}", before="", check="", content=""):
    return (
        listing + "{% for m in messages %}" + check + "<|turn|>{{ m.role }}{{ '\\n' }}" + before
        + (content or "{{ m.content + '' }}")
        + "{% for call in m.tool_calls %}{% set f = call.function %}" + calls + "{% endfor %}"
        + END + "{% endfor %}{{ '<|turn|>assistant\\n' if add_generation_prompt }}"
    )  # fmt: skip


def _refusing(condition):
    return "{{ raise_exception('no') if " + condition + " }}"


_THINK = "{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' if m.reasoning_content }}"
_THOUGHT = "<think>\nHm.\n</think>\n\n"
_HERMES = (
    "{{ '\\n' if m.content or not loop.first }}"
    "<tool_call>{{ '\\n' + f | tojson + '\\n' }}</tool_call>"
)
_HERMES_CALLS = (
    f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>'
)
_XML = (
    "{{ '\\n' if not loop.first else '\\n\\n' if m.content else '' }}"
    "{{ '<tool_call>\\n<function=' + f.name + '>\\n' }}{% for k, v in f.arguments.items() %}"
    "{{ '<parameter=' + k + '>\\n' ~ v ~ '\\n</parameter>\\n' }}{% endfor %}"
    "{{ '</function>\\n</tool_call>' }}"
)
_LIST = (
    f'[{{"name": "weather", "arguments": {_JSON}}}, {{"name": "weather_now", "arguments": {{}}}}]'
)
_IDS = _refusing("m.role == 'tool' and m.tool_call_id | length != 9")
_HARMONY = """{{ tools | tojson if tools }}
{%- for m in messages %}
  {%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
  {%- endif %}
  {%- if m.tool_calls %}{{ raise_exception('no') if m.content and m.thinking }}
    {%- set f = m.tool_calls[0].function -%}
    <|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
    {{- f.arguments | tojson }}<|end_of_turn|>
  {%- elif m.role != 'system' or loop.first %}<|start|>{{ m.role }}
    {{- '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>
  {%- endif %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")

FAMILIES = {
    "hermes": Family(_turns(_HERMES, before=_THINK), [], _HERMES_CALLS, _TAGS, thought=_THOUGHT),
    "hermes with special tokens": Family(
        _turns(_HERMES, before=_THINK), [*_TAGS], _HERMES_CALLS, thought=_THOUGHT
    ),
    "hermes in plain text, with arguments as a string": Family(
        _turns(
            _HERMES.replace(
                "f | tojson", """'{"name": "' + f.name + '", "arguments": ' + f.arguments + '}'"""
            ),
            before=_THINK,
        ),
        [],
        _HERMES_CALLS,
        thought=_THOUGHT,
    ),
    "no tools, no system, and turns that alternate": Family(
        _turns(listing="", check=_refusing("m.role != ['user', 'assistant'][loop.index0 % 2]")),
        [],
        _HERMES_CALLS,
    ),
    "xml": Family(
        _turns(_XML, before=_THINK, check=_refusing("m.role == 'system' and not loop.first")),
        [],
        "<tool_call>\n<function=weather>\n<parameter=days>\n3\n</parameter>\n<parameter=city>\n"
        f"{ARGUMENTS['city']}\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=weather_now>\n</function>\n</tool_call>",
        _TAGS,
        thought=_THOUGHT,
    ),
    "llama": Family(
        _turns(
            _refusing("loop.length > 1")
            + """{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"""
        ),
        ["<|python_tag|>"],
        f'{{"name": "weather", "parameters": {_JSON}}}',
        is_parallel=False,
    ),
    "old mistral": Family(
        _turns(
            "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ f | tojson }}{{ ']' if loop.last }}",
            check=_IDS,
        ),
        ["[TOOL_CALLS]"],
        "[TOOL_CALLS]" + _LIST,
    ),
    "new mistral": Family(
        "{# [THINK] #}"
        + _turns("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", check=_IDS),
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
        f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]weather_now[ARGS]{{}}",
        thought="[THINK]Hm.[/THINK]",
    ),
    "granite 3": Family(
        "{# <|tool_call|> <think></think> <response></response> #}" + _turns(),
        ["<|tool_call|>"],
        "<|tool_call|>" + _LIST,
        thought="<think>Hm.</think>",
        answer="<response>{}</response>",
    ),
    "phi": Family(
        _turns(
            listing="", content="{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}"
        ),
        ["<|tool|>", "<|/tool|>"],
        f"<|tool_call|>{_LIST}<|/tool_call|>",
        ("<|tool_call|>", "<|/tool_call|>"),
    ),
    "harmony": Family(
        _HARMONY,
        ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"],
        f" to=functions.weather<|channel|>commentary json<|message|>{_JSON}",
        is_parallel=False,
        thought="<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
}


class Model:
    """A family's text, and a stand-in for the model that writes given or random tokens."""

    def __init__(self, folder, family, form="byte_level", **files):
        added = [special(x) for x in [END, "<|turn|>", "<|also_end|>", *family.special]]
        added += [AddedToken(x, normalized=False) for x in family.added]
        config = {"chat_template": family.template, "eos_token": END}
        config["tokenizer_class"] = "TokenizersBackend"
        self.tokenizer = save_tokenizer(folder, form, added, **{"tokenizer_config": config} | files)
        self.stops = [self.tokenizer.token_to_id(x) for x in (END, "<|also_end|>")]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": self.stops}))
        self.family, self.text = family, text_of(folder)
        self.width = self.tokenizer.get_vocab_size() + 7  # Models pad their vocabularies.

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def spelled(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def allows(self, constraint, text):
        """Whether the constraint lets the model write this text and then stop."""
        for token in [*self.tokens(text), self.stops[0]]:
            constraint.restrict(logits := np.zeros(self.width, np.float32))
            if logits[token]:
                return False
            constraint.accept(token)
        return True

    def babble(self, constraint, seed, start=""):
        """Returns random tokens up to a stop token. Those that close something are favoured."""
        random, tokens = np.random.default_rng(seed), self.tokens(start)
        for token in tokens:
            constraint.accept(token)
        closers = [
            x for text in ('"', "}", "]", "<|end|>", "[/THINK]") for x in self.tokens(text)[-1:]
        ]
        endings = [self.tokens(x) for x in ("\n</parameter>", "</think>")]
        wish = []
        while len(tokens) < 3000:
            logits = random.gumbel(size=self.width).astype(np.float32)
            logits[closers + self.stops] += 3
            wish = wish or (list(endings[random.integers(2)]) if random.random() < 0.1 else [])
            if wish:
                logits[wish.pop(0)] += 50
            constraint.restrict(logits)
            if (token := int(logits.argmax())) in self.stops:
                return tokens
            constraint.accept(token)
            tokens.append(token)
        raise AssertionError(f"the reply does not end: {self.spelled(tokens)!r}")


def gathered(parts):
    """Returns the reasoning, the answer, and each call's name and arguments."""
    texts, calls = {"reasoning": "", "answer": ""}, []
    for kind, text in parts:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            texts[kind] += text
    return texts["reasoning"], texts["answer"], calls


def read(turn, tokens):
    reasoning, answer, calls = gathered(turn.reader(tokens, True))
    return reasoning, answer, [(name, json.loads(arguments)) for name, arguments in calls]
