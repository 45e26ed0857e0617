"""The result of a search under an error budget, with its report and its file."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from kernweave.passes.precision.choice_file import KIND, VERSION, layer_formats
from kernweave.passes.precision.request import BITS
from kernweave.reports.display import counted, duration, table, to_json
from kernweave.support.json_fields import Field
from kernweave.support.output_files import atomic_write
from kernweave.support.printable import lines

_THIN_MARGIN = 0.9  # of the budget


@dataclass(frozen=True)
class Candidate:
    """One build that the search tried."""

    format: str
    error: float  # the worst on the search's samples, or the first that broke the budget
    seconds: float | None  # None if its error ruled it out


@dataclass(frozen=True, repr=False)
class PrecisionChoice:
    """A format for each layer, and what the search measured. Printing it gives a report.

    Pass it to `kernweave.compile` as `precision`.

    Attributes:
        layers: The format of each layer, by its name and in the model's order.
        max_error: The error budget.
        search_error: The worst error on the samples that influenced the search.
        held_out_error: The worst error on the other samples, or `None` if there are none.
        search_samples: How many samples influenced the search.
        held_out_samples: How many did not.
        moved_samples: How many of `search_samples` were held out at first, and joined the search
            because an earlier choice broke the budget on one of them.
        seconds: The time of a call at the samples' sizes.
        float32_seconds: The same for the model in float32.
        target: The name of the processor that the errors and the times were measured for.
        threads: The number of threads that the times were measured on.
        candidates: The builds that were tried. Each has a `format`, an `error` and `seconds`,
            which is `None` if its error ruled it out.
    """

    layers: dict[str, str]
    max_error: float
    search_error: float
    held_out_error: float | None
    search_samples: int
    held_out_samples: int
    moved_samples: int
    seconds: float
    float32_seconds: float
    target: str
    threads: int
    candidates: list[Candidate]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the choice as a JSON file, whose path then serves as a `precision`.

        Args:
            path: The file to write. An existing file is replaced only once the new one is whole.

        Raises:
            KernweaveError: The file cannot be written.
        """
        with atomic_write(Path(path)) as file:
            file.write(stored_bytes(self))

    def __repr__(self) -> str:
        return f"<kernweave choice of {_counts(self)} for an error of {self.max_error:g}>"

    def __str__(self) -> str:
        return lines(_candidate_table(self), "", *_summary(self), *cautions(self))


def stored_bytes(choice: PrecisionChoice) -> bytes:
    return (to_json({"kind": KIND, "version": VERSION, **asdict(choice)}) + "\n").encode()


def restored(root: Field) -> PrecisionChoice:
    """Reads back what `stored_bytes` wrote."""

    def optional(field: Field) -> float | None:
        return None if field.value is None else field.number()

    candidates = [
        Candidate(x["format"].text(), x.get("error", math.inf).number(), optional(x["seconds"]))
        for x in root["candidates"].elements()
    ]
    return PrecisionChoice(
        layers=layer_formats(root, BITS),
        max_error=root["max_error"].number(),
        search_error=root["search_error"].number(),
        held_out_error=optional(root["held_out_error"]),
        search_samples=root["search_samples"].integer(),
        held_out_samples=root["held_out_samples"].integer(),
        moved_samples=root["moved_samples"].integer(),
        seconds=root["seconds"].number(),
        float32_seconds=root["float32_seconds"].number(),
        target=root["target"].text(),
        threads=root["threads"].integer(),
        candidates=candidates,
    )


def _counts(choice: PrecisionChoice) -> str:
    counts = Counter(choice.layers.values()).most_common()
    return ", ".join(f"{counted(n, 'layer')} in {name}" for name, n in counts) or "no layers"


def _candidate_table(choice: PrecisionChoice) -> str:
    def row(x: Candidate) -> tuple[str, ...]:
        if x.seconds is None:
            reason = "over the budget" if x.error > choice.max_error else "too little margin"
            return x.format, f"{x.error:.1e}", "", "", reason
        speed, note = choice.float32_seconds / x.seconds, "chosen" * (x.seconds == choice.seconds)
        return x.format, f"{x.error:.1e}", duration(x.seconds), f"{speed:.2f}x", note

    return table([("format", "error", "time", "speed", ""), *map(row, choice.candidates)], "<>>><")


def _summary(choice: PrecisionChoice) -> list[str]:
    errors = f"{choice.search_error:.1e} on the search's {counted(choice.search_samples, 'sample')}"
    if choice.held_out_error is not None:
        held_out = counted(choice.held_out_samples, "held-out sample")
        errors = f"{choice.held_out_error:.1e} on {held_out}, and {errors}"
    summary = [
        f"choice: {_counts(choice)}",
        f"error: {errors}; the budget is {choice.max_error:g}",
        f"speed: {duration(choice.seconds)} a call, {choice.float32_seconds / choice.seconds:.2f}x "
        f"float32's speed, on {choice.target} with {counted(choice.threads, 'thread')}",
    ]
    if choice.moved_samples:
        summary.append(
            "an earlier choice broke the budget on a held-out sample, so "
            f"{counted(choice.moved_samples, 'such sample')} joined the search"
        )
    return summary


def cautions(choice: PrecisionChoice) -> list[str]:
    """Says why the budget may not hold on other inputs, if there is a reason to doubt it."""
    if set(choice.layers.values()) <= {"f32"}:
        return []
    if choice.held_out_error is None:
        cause = "no sample is left" if choice.moved_samples else "a single sample leaves none"
        return [f"{cause} to hold out, so the error on other inputs is unknown; give more samples"]
    if max(choice.search_error, choice.held_out_error) > _THIN_MARGIN * choice.max_error:
        return ["the error is close to the budget, so some other inputs may exceed it"]
    return []
