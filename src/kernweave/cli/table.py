"""The commands under `kernweave table`, which read and merge tuning tables."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kernweave.cli import options
from kernweave.frontends.akg.description import Description, read_description
from kernweave.frontends.sources import locate
from kernweave.reports.display import counted, say, table, to_json
from kernweave.runtime.threads import thread_count
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.tuning.tables.check import DEAD, check_table
from kernweave.tuning.tables.listing import list_entries
from kernweave.tuning.tables.lookup import look_up
from kernweave.tuning.tables.merge import merge_tables
from kernweave.tuning.tables.table import TILING_FIELDS, Table, editing, entries

HAS_DEAD_ENTRIES = 3  # an exit status; 1 and 2 mean that no check was made

TableArgument = Annotated[Path, typer.Argument(metavar="TABLE", help="A tuning table.")]

app = typer.Typer(
    help="Show, search, check and merge tuning tables.", no_args_is_help=True, rich_markup_mode=None
)


def _entry_count(number: int) -> str:
    return f"{number} {'entry' if number == 1 else 'entries'}"


def _settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in values.items())


def _signature(leaf: dict[str, Any], inputs: int | None) -> str:
    """Formats a leaf's types and shapes. An arrow follows the inputs, if their count is known."""
    shapes, dtypes = leaf["shapes"], leaf["dtypes"]
    if shapes is not None and len(shapes) == len(dtypes):
        pairs = zip(dtypes, shapes, strict=True)
        ports, rest = [f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in pairs], ""
    else:
        ports, rest = dtypes, f" of {leaf['shape']}"
    if inputs is None or inputs >= len(ports):
        return ", ".join(ports) + rest
    return f"{', '.join(ports[:inputs])} -> {', '.join(ports[inputs:])}{rest}".lstrip()


def _measurement(found: dict[str, Any]) -> str:
    sizes = f", {_settings(found['sizes'])}" if found["sizes"] else ""
    gain = f"{found['speedup']:.2f}x with {_settings(found['schedule'])}"
    return (
        f"{found['kind']} {found['kernel'][:12]} on {found['cpu']} ({found['target']}, "
        f"{counted(found['threads'], 'thread')}{sizes}): "
        f"{gain if found['schedule'] else 'the default stands'}, "
        f"after {counted(len(found['trials']), 'trial')}"
    )


def _entry_lines(entry: dict[str, Any]) -> Iterator[str]:
    yield f"entry {entry['entry']}: {entry['compute']}"
    yield from (f"    {line}" for line in entry["expressions"])
    yield from (f"  note: {note}" for note in entry["notes"])
    if entry["attrs"]:
        yield f"  attrs: {_settings(entry['attrs'])}"
    for leaf in entry["leaves"]:
        yield f"  {_signature(leaf, entry['inputs'])}"
        yield from (f"    {name}: {leaf[name]}" for name in TILING_FIELDS if leaf[name])
        if leaf["attrs"]:
            yield f"    attrs: {_settings(leaf['attrs'])}"
        yield from (f"    {_measurement(found)}" for found in leaf["measurements"])


@app.command()
def show(path: TableArgument, as_json: options.Json = False) -> None:
    """List the entries, with their keys decoded into expressions."""
    listed = list_entries(Table.read(path))
    if as_json:
        say(to_json({"entries": listed}))
        return
    for entry in listed:
        say(*_entry_lines(entry), "")
    leaves = sum(len(entry["leaves"]) for entry in listed)
    say(f"{_entry_count(len(listed))}, {leaves} {'leaf' if leaves == 1 else 'leaves'}")


def _parse_attrs(arguments: list[str] | None) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for argument in arguments or ():
        name, equals, text = argument.partition("=")
        if not name or not equals:
            message = f"{argument!r} should look like enable_auto_fuse=false"
            raise typer.BadParameter(message, param_hint="--attr")
        if name in given:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint="--attr")
        try:
            # Lower case, so that Python's False does not become a string, which counts as true.
            given[name] = text if name in TILING_FIELDS else json.loads(text.lower())
        except ValueError:
            given[name] = text
    return given


def _usage_notes(
    tuning: Table, kernel: Description, given: dict[str, Any], target_name: str
) -> Sequence[str]:
    """Returns notes on how a compile on this machine would use the kernel's entry."""
    from kernweave.frontends.akg.importer import import_description
    from kernweave.passes.pipeline import optimise
    from kernweave.plan.program import plan_program
    from kernweave.runtime.targets import chosen_target, processor_for
    from kernweave.tuning.tables.schedules import TableSchedules

    target = chosen_target(target_name)
    try:
        graph = optimise(import_description(kernel).graph, target)
    except (ModelError, UnsupportedError) as error:
        return ["nothing is used, since the kernel does not compile: " + str(error)]
    schedules = TableSchedules(
        tuning, kernel, target.name, processor_for(target.name), thread_count(None), False, given
    )
    return plan_program(graph, target, schedules).table_notes


@app.command()
def lookup(
    path: TableArgument,
    description: Annotated[
        str, typer.Argument(metavar="DESCRIPTION", help="An AKG kernel description.")
    ],
    attrs: Annotated[
        list[str] | None,
        typer.Option("--attr", metavar="NAME=VALUE", help="Your own attr; it wins if truthy."),
    ] = None,
    target: options.Target = "cpu",
    as_json: options.Json = False,
) -> None:
    """Print the attrs that a table gives a kernel, their origins, and what becomes of them."""
    given, tuning = _parse_attrs(attrs), Table.read(path)
    kernel = read_description(locate(description))
    found = look_up(tuning, kernel, given)
    notes = _usage_notes(tuning, kernel, given, target)
    if as_json:
        say(to_json(asdict(found) | {"notes": notes}))
        return
    say(table([*asdict(found.keys).items(), ("reached", found.reached)], "<<"))
    rows = [(name, json.dumps(value), found.origins[name]) for name, value in found.attrs.items()]
    say("", table([("attr", "value", "from"), *rows], "<<<") if rows else "no attrs")
    say("", *notes)


@app.command()
def check(path: TableArgument, as_json: options.Json = False) -> None:
    """Report entries that no kernel can use, and suspicious ones."""
    tuning = Table.read(path)
    findings, total = check_table(tuning), len(entries(tuning.root))
    dead = sum(finding.severity == DEAD for finding in findings)
    counts = {"dead": dead, "suspicious": len(findings) - dead}
    if as_json:
        say(to_json({"entries": total, **counts, "findings": list(map(asdict, findings))}))
    else:
        for finding in findings:
            entry = f"entry {finding.entry}: " if finding.entry else ""
            say(f"{finding.severity}: {entry}{finding.problem}", f"  at {finding.place}")
        say(f"{_entry_count(total)}; findings: {dead} dead, {counts['suspicious']} suspicious")
    if dead:
        raise typer.Exit(HAS_DEAD_ENTRIES)


@app.command()
def merge(
    paths: Annotated[
        list[Path], typer.Argument(metavar="TABLE...", help="In a conflict, the later one wins.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The table to write; it may be one of those.")
    ],
    as_json: options.Json = False,
) -> None:
    """Combine tables, keeping the measurements of all."""
    with editing(output) as written:
        # Read under the lock: a tuner may be adding to an input that is also the output.
        merged, conflicts = merge_tables(map(Table.read, paths), str(output))
        written.content = merged.content
    total = len(entries(merged.root))
    if as_json:
        listed = list(map(asdict, conflicts))
        say(to_json({"output": str(output), "entries": total, "conflicts": listed}))
        return
    for conflict in conflicts:
        say(
            f"conflict: {json.dumps(conflict.kept)} from {conflict.kept_from} "
            f"replaces {json.dumps(conflict.dropped)}",
            f"  at {conflict.place}",
        )
    say(f"wrote {output}: {_entry_count(total)}, {counted(len(conflicts), 'conflict')}")
