"""Parses a request's body, and holds the fields that all endpoints share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from kernweave.generation.reply import Request
from kernweave.generation.sampling import Sampling
from kernweave.serving.errors import Refusal, unsupported
from kernweave.serving.model import ServedModel
from kernweave.support.limits import DEEPEST_VALUES, LONGEST_STOP, MOST_STOPS

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or each bad item would cost an error
JsonObject = dict[str, Any]

_LONGEST_QUOTE = 80  # characters of a request in an error
_MEDIA_NOTE = "[An image or a file is left out here, because you can read only text.]"


def text_as(convert: Callable[[str], object]) -> BeforeValidator:
    """Lets a string stand for a field's longer form."""
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


AS_TEXT_BLOCKS = text_as(lambda text: [{"type": "text", "text": text}])


def with_notes_for_media(content: Any) -> Any:
    """Puts a note for the model in place of each image or file in a tool's result.

    The result stays in an agent's history, so after a refusal all its later requests would fail.
    """

    def noted(block: Any) -> Any:
        match block:
            case {"type": "document", "source": {"type": "text"}}:
                return block
            case {"type": "image" | "image_url" | "input_audio" | "document" | "file"}:
                return {"type": "text", "text": _MEDIA_NOTE}
        return block

    return [*map(noted, content)] if isinstance(content, list) else content


def _parse_body(data: bytes) -> JsonObject:
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise Refusal("the body must be a JSON object", code="invalid_json")
    level: list[Any] = [value]
    for _ in range(DEEPEST_VALUES):
        members = (x.values() if isinstance(x, dict) else x for x in level)
        if not (level := [x for each in members for x in each if isinstance(x, (dict, list))]):
            return value
    raise Refusal(f"the body is nested past the limit of {DEEPEST_VALUES} levels")


def _refusal_of(error: ValidationError) -> Refusal:
    first = error.errors(include_url=False)[0]
    place, context = ".".join(map(str, first["loc"]))[:_LONGEST_QUOTE], first.get("ctx", {})
    if first["type"] in ("union_tag_invalid", "literal_error"):
        given = repr(context.get("tag", first["input"]))[:_LONGEST_QUOTE]
        known = context.get("expected_tags") or context["expected"]
        message = f"{place}: {given} is not supported by this server, which takes {known}"
        return Refusal(message, 400, "unsupported_value", place)
    wants_object = first["type"] in ("model_type", "model_attributes_type", "dict_type")
    message = "Input should be an object" if wants_object else first["msg"]
    return Refusal(f"{place}: {message}", param=place)


class Fields(BaseModel):
    """A JSON object in which null means that a field is not given. Unknown fields are ignored.

    `UNSUPPORTED` lists the fields that would change the answer in a way that is not implemented,
    each with the values that change nothing.
    """

    model_config = ConfigDict(allow_inf_nan=False, cache_strings=False)
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        given = {name: x for name, x in value.items() if x is not None}
        for name, harmless in cls.UNSUPPORTED.items():
            if name in given and given[name] not in harmless:
                raise unsupported(f"the field {name!r}", name)
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        fields = _parse_body(body.removeprefix(b"\xef\xbb\xbf"))
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _refusal_of(error) from None


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str = "summarized"


def _bias_table(given: Any) -> Any:
    """Also takes llama.cpp's pairs, in which false bans a token."""
    if isinstance(given, list) and all(isinstance(x, list) and len(x) == 2 for x in given):
        return {str(token): bias for token, bias in given}
    return given


class SamplingFields(Fields):
    """The fields that steer generation, under the names of both APIs, llama.cpp and vLLM."""

    UNSUPPORTED = {
        # llama.cpp's
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "grammar": ("",),
        "lora": ([],),
        "mirostat": (0,),
        "n_cmpl": (1,),
        "n_probs": (0,),
        "reasoning_format": ("auto", "deepseek"),
        "tfs_z": (1,),
        "top_n_sigma": (-1, 0),
        "typical_p": (1,),
        "xtc_probability": (0,),
        # vLLM's
        "allowed_token_ids": (),
        "bad_words": ([],),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "logits_processors": ([],),
        "min_tokens": (0,),
        "prompt_logprobs": (),
        "skip_special_tokens": (True,),
        "stop_token_ids": ([],),
        "structured_outputs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    stream: bool = False
    max_tokens: int | None = Field(
        None,
        ge=-2,
        validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict"),
    )
    stop: Annotated[
        Items[Annotated[str, Field(max_length=LONGEST_STOP)]], text_as(lambda x: [x])
    ] = Field([], max_length=MOST_STOPS, validation_alias=AliasChoices("stop", "stop_sequences"))
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: int = -1
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, StrictBool | float] | None, BeforeValidator(_bias_table)] = None
    seed: int | None = None

    def _sampling(self, defaults: Sampling) -> Sampling:
        given = {x.name: getattr(self, x.name) for x in dataclasses.fields(Sampling)}
        if self.logit_bias is not None:
            biases = self.logit_bias.items()
            given["logit_bias"] = {x: -math.inf if bias is False else bias for x, bias in biases}
        if self.seed is not None and self.seed < -1:  # OpenAI's seeds are signed.
            given["seed"] = self.seed % (1 << 64)
        if self.top_p == 0:  # The likeliest token is always kept.
            given |= {"top_p": 1, "top_k": 1}
        sampling = replace(defaults, **{name: x for name, x in given.items() if x is not None})
        if self.repeat_last_n != -1 and sampling.repetition_penalty != 1:
            raise unsupported("a penalty on only the last tokens, repeat_last_n,", "repeat_last_n")
        return sampling

    def request(self, model: ServedModel, prompt: list[int], **more: Any) -> Request:
        limit = model.max_tokens if self.max_tokens is None else self.max_tokens
        return Request(
            prompt=prompt,
            sampling=self._sampling(model.sampling),
            max_tokens=None if limit is None or limit < 0 else limit,
            stop=tuple(filter(None, self.stop)),
            ignores_end=self.ignore_eos,
            **more,
        )
