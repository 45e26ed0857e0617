"""The options that `generate`, `chat` and `serve` share.

A command takes each group as one parameter, through `with_option_groups`. A group checks its
options when it is made, because the compile that follows can take minutes.
"""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernweave.cli import options
from kernweave.reports.display import progress_bar
from kernweave.support.errors import InputError, KernweaveError
from kernweave.support.input_files import read_input

if TYPE_CHECKING:
    from kernweave.generation.decoder import Decoder
    from kernweave.generation.text import Text

System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
Stops = Annotated[
    list[str] | None,
    typer.Option("--stop", metavar="TEXT", help="End the reply before this text; repeatable."),
]
MaxTokens = Annotated[
    int,
    typer.Option(
        "--max-tokens", "--n-predict", "-n", min=-1, help="The longest reply; -1 is no limit."
    ),
]
Context = Annotated[
    int,
    typer.Option(
        "--context",
        "--ctx-size",
        "-c",
        min=0,
        show_default=False,
        help="The most tokens in a prompt and its reply; 0 is as many as fit.",
    ),
]

_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def text_in(data: bytes, what: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise KernweaveError(f"{what} is not UTF-8 text at byte {error.start}") from None


def text_of_file(path: Path) -> str:
    return text_in(read_input(path, InputError), str(path))


@dataclass(frozen=True)
class ModelOptions:
    """Names a language model, and says how to compile and run it."""

    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub name, a folder or a GGUF file.")
    ]
    precision: options.PrecisionName = None
    samples: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A text that guides int8 or int4.")
    ] = None
    cache_dtype: Annotated[
        str, typer.Option(metavar="TYPE", help="float32, float16, bfloat16 or int8.")
    ] = "float32"
    chunk: Annotated[int, typer.Option(min=1, help="Prompt tokens to read in one step.")] = 512
    speculate: Annotated[bool, typer.Option(help="Guess tokens ahead while that pays.")] = True
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A smaller model that makes the guesses.")
    ] = None
    draft_precision: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="The draft's --precision, by default int4.")
    ] = None
    threads: options.Threads = None
    target: options.Target = "cpu"

    def __post_init__(self) -> None:
        if self.draft is not None and not self.speculate:
            raise typer.BadParameter("it excludes --no-speculate", param_hint="--draft")

    def text(self, context: int = 0) -> Text:
        """Reads the tokenizer and the chat template, to check a command before the compile.

        It refuses a `context` that is longer than the model's.
        """
        from kernweave.frontends.decoder.locating import locate_config
        from kernweave.frontends.decoder.model import DecoderModel
        from kernweave.generation.model_text import text_of

        model = DecoderModel(locate_config(self.model))
        if context > (longest := model.config.longest):
            message = f"{context:,} tokens are more than the model's {longest:,}"
            raise typer.BadParameter(message, param_hint="--context")
        return text_of(model)

    def open(self) -> Decoder:
        """Compiles the model, with a progress bar. The caller has to pass `speculate` on."""
        from kernweave.generation.decoder import Decoder

        with progress_bar() as progress:
            return Decoder(
                self.model,
                precision=self.precision,
                samples=[*map(text_of_file, self.samples or ())] or None,
                cache_dtype=self.cache_dtype,
                threads=self.threads,
                target=self.target,
                chunk=self.chunk,
                draft=self.draft,
                draft_precision=self.draft_precision,
                progress=progress,
            )


def _bias(argument: str) -> tuple[int, float]:
    """Parses TOKEN=BIAS, or TOKEN+BIAS and TOKEN-BIAS as llama.cpp writes them."""
    try:
        if match := re.fullmatch(r"(\d+)(?:=|(?=[-+]))(.+)", argument):
            return int(match[1]), float(match[2])
    except ValueError:
        pass
    message = f"{argument!r} should be a token's number and its bias, as in 504=-2.5 or 504-inf"
    raise typer.BadParameter(message, param_hint="--logit-bias")


@dataclass(frozen=True)
class SamplingOptions:
    """The fields of `Sampling`. Each is None unless the user gave it."""

    temperature: Annotated[
        float | None, typer.Option("--temperature", "--temp", min=0, help="0 is greedy.")
    ] = None
    top_k: Annotated[
        int | None, typer.Option(min=-1, help="Sample among so many tokens; 0 is all.")
    ] = None
    top_p: Annotated[float | None, typer.Option(help="Sample within this probability.")] = None
    min_p: Annotated[
        float | None, typer.Option(help="Drop tokens below this share of the top probability.")
    ] = None
    repetition_penalty: Annotated[
        float | None,
        typer.Option(
            "--repetition-penalty", "--repeat-penalty", help="Above 1, discourages seen tokens."
        ),
    ] = None
    presence_penalty: Annotated[
        float | None, typer.Option(help="Lowers the logit of each token in the reply.")
    ] = None
    frequency_penalty: Annotated[
        float | None, typer.Option(help="The same, for each time that the token occurs.")
    ] = None
    logit_bias: Annotated[
        list[str] | None,
        typer.Option(metavar="TOKEN=BIAS", help="Add to a token's logit; -inf bans the token."),
    ] = None
    seed: Annotated[
        int | None, typer.Option(min=-1, help="Makes sampling repeatable; -1 is a random seed.")
    ] = None

    def __post_init__(self) -> None:
        from kernweave.generation.sampling import Sampling

        Sampling(**self.given())

    def given(self) -> dict[str, Any]:
        """Returns the options that the user gave, as arguments for `Sampling`."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if "logit_bias" in given:
            given["logit_bias"] = dict(map(_bias, given["logit_bias"]))
        return given


def _template_variables(argument: str) -> dict[str, Any]:
    """Parses a JSON object, or NAME=VALUE. A value that is not JSON is text."""
    name, equals, text = argument.partition("=")
    is_pair = equals and name.isidentifier()
    try:
        value = json.loads(text if is_pair else argument)
    except (ValueError, RecursionError):
        value = _PYTHON_WORDS.get(text, text)
    if is_pair:
        return {name: value}
    if not isinstance(value, dict):
        message = f"{argument!r} should look like reasoning_effort=low, or be a JSON object"
        raise typer.BadParameter(message, param_hint="--template-option")
    return value


@dataclass(frozen=True)
class TemplateOptions:
    """What the chat template takes beside the messages."""

    thinking: Annotated[
        bool | None,
        typer.Option("--thinking/--no-thinking", help="Set the template's enable_thinking."),
    ] = None
    template_option: Annotated[
        list[str] | None,
        typer.Option(
            "--template-option",
            "--chat-template-kwargs",
            metavar="NAME=VALUE",
            help="A variable for the chat template, or a JSON object of them.",
        ),
    ] = None

    def __post_init__(self) -> None:
        self.variables()

    def variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for argument in self.template_option or ():
            variables |= _template_variables(argument)
        if self.thinking is not None:
            variables["enable_thinking"] = self.thinking
        return variables
