"""The command line of the benchmarks: `python -m benchmarks [SECTION...]`."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.connectors import measure_connectors
from benchmarks.footprint import measure_footprint
from benchmarks.memory import measure_in_memory_queries
from benchmarks.models import measure_modeltest
from benchmarks.recovery import measure_recovery
from benchmarks.run import FULL_ROW_COUNT, BenchmarkRun
from benchmarks.serving import measure_serving
from benchmarks.tables import Table
from benchmarks.throughput import (
    measure_batch,
    measure_batch_parquet,
    measure_batch_small,
    measure_batch_untuned,
    measure_flink,
    measure_interfaces,
)

SECTIONS: dict[str, Callable[[BenchmarkRun], Table]] = {
    "batch": measure_batch,
    "small": measure_batch_small,
    "untuned": measure_batch_untuned,
    "parquet": measure_batch_parquet,
    "memory": measure_in_memory_queries,
    "interfaces": measure_interfaces,
    "serving": measure_serving,
    "recovery": measure_recovery,
    "connectors": measure_connectors,
    "footprint": measure_footprint,
    "modeltest": measure_modeltest,
    "flink": measure_flink,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Times Nestream and its peers.")
    add_argument = parser.add_argument
    add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all but flink)"
    )
    add_argument(
        "-k", action="append", default=[], metavar="TEXT", help="only the workloads with this in their name"
    )
    add_argument("--rows", type=int, default=FULL_ROW_COUNT)
    add_argument("--repeats", type=int, default=3)
    add_argument(
        "--data", type=Path, default=Path(__file__).with_name("data"), help="where to keep the inputs"
    )
    add_argument("--publish", action="store_true", help="write the results into docs/performance.md")
    args = parser.parse_args()
    if unknown_sections := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown section: {', '.join(unknown_sections)}")
    args.data.mkdir(parents=True, exist_ok=True)
    for section in args.sections or [name for name in SECTIONS if name != "flink"]:
        with tempfile.TemporaryDirectory() as scratch_directory:
            table = SECTIONS[section](
                BenchmarkRun(args.rows, args.repeats, args.data.resolve(), Path(scratch_directory), args.k)
            )
        print(f"\n{section}\n\n{table.to_markdown()}\n", flush=True)
        if args.publish:
            table.publish_section(section)
            if section == "batch":
                from benchmarks.chart import save_chart

                save_chart(table)


if __name__ == "__main__":
    main()
