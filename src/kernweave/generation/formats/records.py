"""The formats of tool calls and of reasoning, as data for the reader and the grammar.

A format consists of patterns. A pattern is literal text, apart from four characters: `~` is any
white space, `@` is a tool's name, `#` is a call's id, and `$` is the end of the reply. A field
lists alternatives, of which the reader takes the first that matches.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Patterns = tuple[str, ...]
# Where the prompt leaves the assistant's turn. Reasoning can only open at the start.
Stage = Literal["start", "reasoning", "answer"]

SPACES = " \t\r\n"
ID_LENGTH = 9  # Mistral's ids have this many letters and digits.
PARAMETER, PARAMETER_END = "<parameter=", "\n</parameter>"


@dataclass(frozen=True)
class Calls:
    """Calls are `opening head ARGUMENTS tail (between head ARGUMENTS tail)* closing`.

    A template uses the format if `sign` is found in it, or in what it writes for a call of `probe`.
    A hint stands for the opening at the start of a line, if the name of a tool follows. `written`
    goes before, between and after the calls of an earlier turn, if the template cannot write them.
    """

    sign: str
    opening: Patterns
    head: Patterns
    tail: Patterns
    between: Patterns = ()
    closing: Patterns = ("",)
    hint: Patterns = ()
    gap: str = ""  # what templates put between an answer and a call
    is_xml: bool = False  # The arguments are parameters in tags, and not a JSON object.
    is_channel: bool = False  # A call is a message of its own, and never part of an answer.
    ends_reasoning: bool = False  # The model may begin a call without closing its reasoning.
    written: tuple[str, str, str] | None = None
    result_role: str = "tool"
    system_field: str | None = None  # The template takes the tools from the system message.


@dataclass(frozen=True)
class Reasoning:
    """A turn is `(opening REASONING closing)? answer_opening ANSWER answer_closing`.

    `padding` holds the characters that are trimmed from both ends of the reasoning and from the
    start of the answer. `written` goes before the reasoning, after it and after the answer of an
    earlier turn, if the template has no field for reasoning.
    """

    sign: str
    opening: Patterns
    closing: Patterns
    written: tuple[str, str, str] | None = None
    padding: str = ""
    answer_opening: Patterns = ("",)
    answer_closing: Patterns = ()


_NAME = '"name"~:~"@"~,~'
_OBJECT = ("~{~" + _NAME + '"arguments"~:~',)
_NEXT_MESSAGE = ("<|end|><|start|>assistant", "<|end|>")
_CONTENT_TYPES = ("", "json", "code", "<|constrain|>json", "<|constrain|>JSON")
# gpt-oss sometimes names this channel before the one that it means.
_STRAY_CHANNELS = ("", "<|channel|>commentary")

HERMES = Calls(
    sign=r'<tool_call>\s*\{\s*"name"',
    opening=("<tool_call>",),
    head=_OBJECT,
    tail=("~}~</tool_call>",),
    between=("~<tool_call>",),
    gap="\n",
    written=("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
)
_QWEN_XML = Calls(
    sign=r"<tool_call>\s*<function=probe>\s*<parameter=",
    opening=("<tool_call>",),
    hint=("",),
    head=("~<function=@>",),
    tail=("~</function>~</tool_call>", "~</function>"),
    between=("~<tool_call>",),
    gap="\n\n",
    is_xml=True,
    ends_reasoning=True,
)
_LLAMA = Calls(
    sign=r'\{"name": "probe", "parameters": \{"probe_key"',
    opening=("<|python_tag|>",),
    hint=("",),
    head=tuple(
        f'~{{~{kind}{_NAME}"{key}"~:~'
        for kind in ("", '"type"~:~"function"~,~')
        for key in ("parameters", "arguments")
    ),
    tail=("~}",),
)
_MISTRAL_LIST = Calls(
    sign=r"\[TOOL_CALLS\]\s*\[\{",
    opening=("[TOOL_CALLS]~[",),
    head=_OBJECT,
    tail=("~}", '~,~"id"~:~"#"~}'),
    between=("~,",),
    closing=("~]",),
)
_MISTRAL = Calls(
    sign=r"\[TOOL_CALLS\]probe\[",
    opening=("[TOOL_CALLS]",),
    head=("@[ARGS]~", "@[CALL_ID]#[ARGS]~"),
    tail=("",),
    between=("[TOOL_CALLS]",),
    ends_reasoning=True,
)
_PHI = Calls(
    sign=r"<\|/tool\|>",
    opening=("<|tool_call|>~[", "<|tool_call|>", "functools["),
    hint=("[",),
    head=_OBJECT,
    tail=("~}",),
    between=("~,", "~]~<|/tool_call|>~<|tool_call|>~[", "~<|/tool_call|>~<|tool_call|>"),
    closing=("~]~<|/tool_call|>", "~]", "~<|/tool_call|>"),
    written=("<|tool_call|>[", ", ", "]<|/tool_call|>"),
    result_role="tool_response",
    system_field="tools",
)
_GRANITE_3 = Calls(
    sign=r"<\|tool_call\|>",
    opening=("<|tool_call|>~[", "<tool_call>~["),
    head=_OBJECT,
    tail=("~}",),
    between=("~,",),
    closing=("~]",),
    written=("<|tool_call|>[", ", ", "]"),
)
_HARMONY = Calls(
    sign=r"to=functions\.probe<\|channel\|>",
    opening=("<|channel|>commentary to=", "<|channel|>analysis to=", "~to="),
    head=tuple(
        f"functions.@{channel}~{kind}<|message|>~"
        for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
        for kind in _CONTENT_TYPES
    ),
    tail=("<|call|>", ""),
    is_channel=True,
)
CALLS = (_HARMONY, _QWEN_XML, HERMES, _MISTRAL_LIST, _MISTRAL, _LLAMA, _PHI, _GRANITE_3)

NO_REASONING = Reasoning("", (), ())
REASONINGS = (
    Reasoning(
        sign=r"<\|channel\|>analysis<\|message\|>",
        opening=tuple(f"{x}<|channel|>analysis<|message|>" for x in _STRAY_CHANNELS),
        closing=_NEXT_MESSAGE,
        answer_opening=tuple(
            f"~{stray}<|channel|>{channel}~{kind}<|message|>"
            for stray in _STRAY_CHANNELS
            for channel in ("final", "commentary")
            for kind in _CONTENT_TYPES
        ),
        answer_closing=_NEXT_MESSAGE,
    ),
    Reasoning(
        sign="<think></think>.*<response></response>",
        opening=("<think>",),
        closing=("</think>",),
        written=("<think>", "</think><response>", "</response>"),
        answer_opening=("~<response>", ""),
        answer_closing=("</response>~$",),
    ),
    Reasoning(
        sign="Here is my thought process:",
        opening=("Here is my thought process:", "Here's my thought process:"),
        closing=("Here is my response:", "Here's my response:"),
        written=("Here is my thought process:\n", "\n\nHere is my response:\n", ""),
        padding=SPACES,
    ),
    Reasoning(r"\[THINK\]", ("[THINK]",), ("[/THINK]",), ("[THINK]", "[/THINK]", "")),
    Reasoning("</?think>", ("<think>",), ("</think>",), ("<think>\n", "\n</think>\n\n", ""), "\n"),
)
