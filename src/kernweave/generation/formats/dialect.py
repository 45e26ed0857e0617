"""Finds out how a chat template writes a conversation, by giving it small ones."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any

from kernweave.generation.chat import Chat
from kernweave.generation.formats.markers import Markers
from kernweave.generation.formats.records import CALLS, HERMES, ID_LENGTH, NO_REASONING, REASONINGS
from kernweave.generation.messages import Message
from kernweave.generation.tokenizer import ModelTokenizer
from kernweave.support.errors import KernweaveError

_USER = {"role": "user", "content": "probe_question"}
_SYSTEM = {"role": "system", "content": "probe_system"}
_ASSISTANT = {"role": "assistant", "content": "probe_answer"}
_THOUGHT = {"reasoning_content": "probe_thought", "thinking": "probe_thought"}
_ARGUMENTS = {"probe_key": "probe_value"}
_WRITTEN_ARGUMENTS = re.compile(r'"probe_key": ?"probe_value"|=probe_key>\s*probe_value')
_PROPERTIES = {"probe_key": {"type": "string", "description": "A key."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["probe_key"]}
_FUNCTION = {"name": "probe", "description": "probe_description", "parameters": _PARAMETERS}


def _exchange(arguments: Any, count: int = 1, id_length: int = ID_LENGTH) -> list[Message]:
    """Returns a question, a message with `count` calls, and their results."""
    ids = [str(number) * id_length for number in range(count)]
    function = {"name": "probe", "arguments": arguments}
    calls = [{"id": x, "type": "function", "function": function} for x in ids]
    result = {"role": "tool", "name": "probe", "content": "probe_result"}
    reply = {"role": "assistant", "content": "", "tool_calls": calls}
    return [_USER, reply, *(result | {"tool_call_id": x} for x in ids)]


class Dialect:
    """A template's formats, and what it can and cannot write.

    A template that has none of the known formats for calls gets Hermes's, and is then shown neither
    tools nor calls: history.py writes those into the messages.
    """

    def __init__(self, chat: Chat, tokenizer: ModelTokenizer, stops: Collection[int]) -> None:
        self.chat = chat
        added = tokenizer.backend.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in added.items()}
        self.markers = Markers({x: n for n, x in tokenizer.special_tokens.items()}, stops)
        self._usual_function: Any = None
        if not self._written(_USER):  # A template named tool_use may need tools.
            self._usual_function = _FUNCTION
        self._probe_roles()
        self._probe_tools()
        self._probe_reasoning()

    def _written(self, *messages: Message, function: Any = None, **variables: Any) -> str:
        """Returns what the template writes, or nothing if it refuses."""
        if function := function or self._usual_function:
            variables["tools"] = [{"type": "function", "function": function}]
        try:
            return self.chat.render(messages, variables)
        except KernweaveError:
            return ""

    def _probe_roles(self) -> None:
        self.works = bool(self._written(_USER, _ASSISTANT, _USER))
        self.takes_system = "probe_system" in self._written(_SYSTEM, _USER)
        # Some of Mistral's templates write it only if the last message is the user's.
        self.always_takes_system = "probe_system" in self._written(_SYSTEM, _USER, _ASSISTANT)
        twice = self._written(_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER)
        self.takes_late_system = twice.count("probe_system") > 1
        self.alternates = self.works and not self._written(_USER, _USER)

    def _probe_tools(self) -> None:
        def written(messages: list[Message]) -> str:
            return self._written(*messages, function=_FUNCTION)

        listing = written([_USER])
        as_object, as_text = (written(_exchange(x)) for x in (_ARGUMENTS, json.dumps(_ARGUMENTS)))
        self.wants_text_arguments = not _WRITTEN_ARGUMENTS.search(as_object)
        arguments = json.dumps(_ARGUMENTS) if self.wants_text_arguments else _ARGUMENTS
        exchange = as_text if self.wants_text_arguments else as_object
        evidence = "\n".join([exchange, listing, self.chat.template])
        has_call = bool(_WRITTEN_ARGUMENTS.search(exchange))
        known = [x for x in CALLS if re.search(x.sign, evidence) and (has_call or x.written)]
        self.calls = self.markers.bind(known[0] if known else HERMES)
        self.lists_tools = bool(known) and "probe_description" in listing
        self.writes_calls = bool(known) and has_call
        self.writes_results = bool(known) and "probe_result" in exchange
        self.writes_several_calls = written(_exchange(arguments, 2)).count("probe_value") > 1
        self.wants_short_ids = not written(_exchange(arguments, id_length=2 * ID_LENGTH))
        question, reply, result = _exchange(arguments)
        self._thoughtful_call = written([question, reply | _THOUGHT, result])
        with_both = written([question, reply | _THOUGHT | _ASSISTANT, result])
        self.refuses_answer_beside_reasoning = bool(self._thoughtful_call) and not with_both
        self.wants_descriptions = not self._written(_USER, function={"name": "probe"})

    def _probe_reasoning(self) -> None:
        known = [x for x in REASONINGS if re.search(x.sign, self.chat.template)]
        self.reasoning = self.markers.bind(known[0] if known else NO_REASONING)
        last = self._written(_USER, _ASSISTANT | _THOUGHT, add_generation_prompt=False)
        self.writes_reasoning = "probe_thought" in last + self._thoughtful_call
        # Granite 3 has this name for `enable_thinking`.
        self.has_thinking_switch = self._written(_USER, thinking=True) != self._written(_USER)
