"""Races small graphs, one for each form of an operator, against ONNX Runtime.

A speed above 1 means that Kernweave is faster. The command exits with 1 if a case fails or runs
below 0.9x.
"""

from __future__ import annotations

import argparse
import fnmatch
import sys
from statistics import geometric_mean

from benchmarks.arguments import positive
from benchmarks.operators.cases import CASES, FAMILIES
from benchmarks.operators.measure import Pair
from kernweave.reports.display import duration

_FLOOR = 0.9


def _matching(pattern: str) -> list[str]:
    if names := list(FAMILIES.get(pattern, ())) or fnmatch.filter(CASES, pattern):
        return names
    raise argparse.ArgumentTypeError(f"no case or family matches {pattern!r}; see --list")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", type=_matching, metavar="NAME", help="a case, a glob or a family")
    add_open = parser.add_mutually_exclusive_group().add_argument
    for flag, openness, text in (
        ("--open", "batch", "leave the batch size open"),
        ("--open-all", "all", "leave all sizes open but those of channels"),
    ):
        add_open(flag, dest="openness", action="store_const", const=openness, help=text)
    add("--threads", type=positive, default=2, help="(default: 2)")
    add("--rounds", type=positive, default=5, help="(default: 5)")
    add("--check", action="store_true", help="compile and compare the results, but time nothing")
    add("--list", action="store_true", help="print the cases by family")
    parser.set_defaults(openness="none")
    return parser.parse_args()


def _list(names: list[str]) -> None:
    for family, cases in FAMILIES.items():
        if members := [name for name in names if name in cases]:
            print(f"{family}:", *members, sep="\n  ")


def _summarise(speeds: dict[str, float]) -> list[str]:
    """Prints the mean and the slow cases, and returns the names of those."""
    slow = sorted((name for name in speeds if speeds[name] < _FLOOR), key=speeds.__getitem__)
    if speeds:
        print(f"geometric mean of {len(speeds)}: {geometric_mean(speeds.values()):.2f}x")
        print(f"under {_FLOOR}x:", ", ".join(f"{x} {speeds[x]:.2f}x" for x in slow) or "none")
    return slow


def main() -> int:
    arguments = _parse()
    names = list(dict.fromkeys(name for found in arguments.cases for name in found) or CASES)
    if arguments.list:
        _list(names)
        return 0
    speeds, failed, width = {}, [], max(map(len, names))
    for name in names:
        try:
            pair = Pair(CASES[name], arguments.openness, arguments.threads)
            line = f"compile {pair.compile_seconds:4.1f} s  error {pair.checked_error():.0e}"
        except Exception as error:  # The engines' errors share no base class.
            print(f"{name:{width}}  FAILED: {error}", flush=True)
            failed.append(name)
            continue
        if not arguments.check:
            timing = pair.timing(arguments.rounds)
            speeds[name] = timing.speed.median
            line = (
                f"kernweave {duration(timing.our_seconds):>9}  "
                f"onnxruntime {duration(timing.peer_seconds):>9}  "
                f"{speeds[name]:5.2f}x  spread {timing.speed.spread:4.0%}  {line}"
            )
        print(f"{name:{width}}  {line}", flush=True)
    slow = _summarise(speeds)
    if failed:
        print("failed:", ", ".join(failed))
    return int(bool(slow or failed))


if __name__ == "__main__":
    sys.exit(main())
