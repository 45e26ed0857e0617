"""The command `kernweave serve`, which answers the clients of OpenAI and Anthropic."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernweave.cli.language_options import (
    Context,
    MaxTokens,
    ModelOptions,
    SamplingOptions,
    TemplateOptions,
    text_of_file,
)
from kernweave.cli.option_groups import with_option_groups
from kernweave.serving.access import Access
from kernweave.serving.errors import log
from kernweave.support.errors import KernweaveError
from kernweave.support.limits import MOST_CONNECTIONS
from kernweave.support.printable import printable

if TYPE_CHECKING:
    from kernweave.generation.text import Text

_PACKAGES = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")
_MOST_PLACES = MOST_CONNECTIONS // 4  # of each kind, which leaves connections for other requests


@dataclass(frozen=True)
class AccessOptions:
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs an API key.")
    ] = "127.0.0.1"
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="KERNWEAVE_API_KEY", help="The key that clients send."),
    ] = None
    api_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file that holds that key.")
    ] = None
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let the pages of this origin in; repeatable."),
    ] = None
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Another name of this server; repeatable."),
    ] = None

    def access(self) -> Access:
        key = text_of_file(self.api_key_file).strip() if self.api_key_file else self.api_key
        return Access(self.host, self.port, key, self.allow_origin or (), self.allow_host or ())


def _name_of(model: str) -> str:
    """A local model goes by its own name, so that clients do not learn where it lies."""
    path = Path(model)
    return path.absolute().name.removesuffix(".gguf") if path.exists() else model


def _bytes(gibibytes: float | None) -> int | None:
    return None if gibibytes is None else int(gibibytes * 2**30)


def _check_text(text: Text, variables: dict[str, Any]) -> None:
    """Refuses a model without a tokenizer, whose replies would be empty, and bad variables."""
    from kernweave.generation.turns import prepare_turn

    text.encode("?", chat=False)
    if variables:
        prepare_turn(text, [{"role": "user", "content": "?"}], variables=variables)


@with_option_groups
def serve(
    *,
    model: ModelOptions,
    network: AccessOptions,
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The model's name in responses.")
    ] = None,
    parallel: Annotated[
        int, typer.Option(min=1, max=_MOST_PLACES, help="Replies to generate at once.")
    ] = 8,
    queue: Annotated[
        int, typer.Option(min=0, max=2 * _MOST_PLACES, help="Replies that may wait for those.")
    ] = 64,
    context: Context = 0,
    cache_memory: Annotated[
        float | None, typer.Option(min=0, max=1e6, metavar="GIB", help="Memory for all KV caches.")
    ] = None,
    cache_folder: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep evicted conversations here.")
    ] = None,
    cache_folder_size: Annotated[
        float | None, typer.Option(min=0, max=1e6, metavar="GIB", help="The most to keep there.")
    ] = None,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long replies may go on after SIGTERM or Ctrl-C.")
    ] = 25,
    max_tokens: MaxTokens = -1,
    sampling: SamplingOptions,
    template: TemplateOptions,
) -> None:
    """Serve a language model to the clients of OpenAI and Anthropic."""
    if missing := [package for package in _PACKAGES if not find_spec(package)]:
        raise KernweaveError(
            f"the server needs {', '.join(missing)}: pip install 'kernweave[serve]'"
        )
    from kernweave.generation.batching.disk_cache import check_folder
    from kernweave.generation.reply import Request
    from kernweave.generation.turns import warm_up
    from kernweave.serving.model import ServedModel
    from kernweave.serving.server import Server

    if cache_folder_size is not None and cache_folder is None:
        raise typer.BadParameter("it needs --cache-folder", param_hint="--cache-folder-size")
    access = network.access()
    if cache_folder:
        check_folder(cache_folder)
    # A compile can take minutes, so the port is taken and the options are tried first.
    with access.listen() as listener:
        _check_text(model.text(context), variables := template.variables())
        decoder = model.open()
        warm_up(text := decoder._text)
        budgets = {"memory": _bytes(cache_memory), "disk_bytes": _bytes(cache_folder_size)}
        scheduler = decoder._scheduler(
            most_running=parallel,
            context=context or None,
            disk=cache_folder,
            speculate=model.speculate,
            **{budget: size for budget, size in budgets.items() if size is not None},
        )
        served = ServedModel(
            name=printable(name or _name_of(model.model)),
            text=text,
            scheduler=scheduler,
            capacity=parallel + queue,
            sampling=replace(text.sampling, **sampling.given()),
            variables=variables,
            max_tokens=max_tokens,
        )
        served.reply(Request([0], served.sampling))  # A bad default would fail every request.
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        log.setLevel(logging.INFO)
        log.info("serving %s with a context of %d tokens", served.name, scheduler.context)
        if not text.has_template:
            log.info("it has no chat template, so it serves only /v1/completions")
        Server(served, access, drain_seconds).run_alone(listener)
