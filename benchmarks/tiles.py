"""The core planner's own choice for SigLIP So400m's layers, against ipu-stack's grids."""

from __future__ import annotations

import argparse
import time

from benchmarks.arguments import positive
from benchmarks.networks import siglip_layers
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.mesh.machine import find_mesh
from kernweave.mesh.planner import Pins, plan_mesh
from kernweave.reports.census.summary import summarise
from kernweave.reports.census.taking import census_of_plan
from kernweave.reports.display import duration, table

# For each product's M, N and K, the parts that ipu-stack cuts them into.
PUBLISHED_GRIDS: Pins = {
    (729, 3456, 1152): (3, 54, 9),
    (729, 729, 72): (8, 11, 1),
    (729, 72, 729): (8, 1, 8),
    (729, 1152, 1152): (5, 24, 12),
    (729, 4304, 1152): (9, 27, 6),
    (729, 1152, 4304): (6, 9, 27),
}
COLUMNS = ["layers", "grids", "predicted cycles", "saved", "in exchanges", "phases"]
COLUMNS += ["movement records", "tile bytes", "planning"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("--layers", nargs="+", type=positive, default=[1, 4, 27])
    parser.add_argument("--precision", choices=("fp8", "f16"), default="fp8")
    arguments, mesh, rows = parser.parse_args(), find_mesh("ipu21"), []
    for layers in arguments.layers:
        model, pinned = siglip_layers(layers).SerializeToString(), 0
        for pins in (PUBLISHED_GRIDS, {}):
            start = time.perf_counter()
            graph = open_model_file(locate(model)).convert(None).graph
            plan = plan_mesh(graph, mesh, arguments.precision, pins)
            seconds, cycles = time.perf_counter() - start, plan.predicted_cycles
            census, pinned = summarise(census_of_plan(plan)), pinned or cycles
            rows.append(
                [
                    str(layers),
                    "pinned" if pins else "own",
                    f"{cycles:,}",
                    "" if pins else f"{1 - cycles / pinned:.1%}",
                    f"{sum(phase.exchange_cycles for phase in plan.phases) / cycles:.0%}",
                    str(census["phases"]),
                    f"{census['movement_records']:,}",
                    f"{plan.max_core_bytes:,}",
                    duration(seconds),
                ]
            )
    print(table([COLUMNS, *rows], "><>>>>>>>"))


if __name__ == "__main__":
    main()
