"""Atheris drives a campaign: it keeps the files that reach new code, and hands them back."""

from __future__ import annotations

import gc
import inspect
import marshal
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from random import Random

import atheris

from fuzz.campaign import Campaign, digest_of
from fuzz.mutators import Files, mutated

_LARGEST = 1 << 18  # bytes in the files of one case


def _instrument(watched: Sequence[str]) -> None:
    prefixes = tuple(f"kernweave.{name}" for name in watched)
    for prefix in prefixes:
        import_module(prefix)  # A module that has moved would otherwise go unwatched in silence.
    for name, module in list(sys.modules.items()):
        if name.startswith(prefixes):
            own = [x for x in vars(module).values() if getattr(x, "__module__", None) == name]
            members = [x for owner in filter(inspect.isclass, own) for x in vars(owner).values()]
            for function in filter(inspect.isfunction, own + members):
                atheris.instrument_func(function)


def run_guided(
    campaign: Campaign, groups: list[list[Files]], watched: Sequence[str], runs: int, seed: int
) -> None:
    """Ends the process. Only mutated files count, and each of them once."""
    seen = {digest_of(files) for group in groups for files in group}

    def mutate(data: bytes, most: int, entropy: int) -> bytes:
        rng = Random(entropy)
        while True:
            if len(data) > 1 and rng.random() < 0.3:
                files = marshal.loads(data)
            else:
                files = rng.choice(rng.choices(groups, [len(x) ** 0.3 for x in groups])[0])
            for _ in range(rng.choice([1, 1, 1, 2, 3])):
                files = mutated(rng, files)
            if len(packed := marshal.dumps(files)) <= most and digest_of(files) not in seen:
                return packed

    def read(data: bytes) -> None:
        if len(data) <= 1 or (digest := digest_of(files := marshal.loads(data))) in seen:
            return  # libFuzzer starts with inputs of its own, and repeats some
        seen.add(digest)
        campaign.read(files)
        if campaign.runs % 1000 == 0 or campaign.runs == runs:
            print(campaign.summary(), flush=True)
        if campaign.runs == runs:
            os._exit(bool(campaign.findings))  # libFuzzer never returns

    _instrument(watched)
    gc.freeze()  # or each collection would walk all of PyTorch
    options = {"seed": seed, "max_len": _LARGEST, "len_control": 0, "verbosity": 0}
    # The campaign has its own limits on time and memory, and keeps its own findings.
    options |= {"rss_limit_mb": 0, "timeout": 1000, "report_slow_units": 1000, "handle_segv": 0}
    flags = [f"-{name}={value}" for name, value in options.items()]
    flags.append(f"-artifact_prefix={campaign.folder}/")
    atheris.Setup([sys.argv[0], *flags], read, custom_mutator=mutate)
    atheris.Fuzz()
