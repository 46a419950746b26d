"""Measure resilient_loader beside other loaders. Linux only; leave the machine idle meanwhile."""

from __future__ import annotations

import argparse
import gc
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.measure import RunFailed
from benchmarks.server import serve
from benchmarks.workloads import WORKLOADS, Setup

PAGE = Path(__file__).resolve().parent.parent / "docs" / "speed.md"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)} (default: all)"
    )
    parser.add_argument("--quick", action="store_true", help="one round of tiny epochs, to see that everything runs")
    parser.add_argument("--write", action="store_true", help="put the summary into docs/speed.md and its chart")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    if arguments.write and (arguments.quick or arguments.workloads):
        parser.error("--write needs a full run: leave out --quick and the workloads")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    torch.set_num_threads(1)  # as in workers; and OpenMP's threads would not survive the fork for each run
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", module="torchdata")
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # which complains as it tidies up after Grain
    sections, failed = {}, []
    with tempfile.TemporaryDirectory() as folder, serve(folder) as server:
        setup = Setup(folder, server, arguments.quick)
        for name in arguments.workloads or WORKLOADS:
            gc.collect()  # or every run would inherit a collection that is nearly due
            began = time.monotonic()
            try:
                sections[name] = WORKLOADS[name](setup)
            except RunFailed as error:
                failed.append(name)
                print(f"{name} failed: {error}", file=sys.stderr)
            else:
                print(f"{sections[name].markdown(name)}\n\n({time.monotonic() - began:.0f} s)\n", flush=True)
    print(report.summary(sections))
    if failed:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    elif arguments.write:
        report.write(sections, PAGE)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
