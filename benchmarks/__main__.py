"""`python -m benchmarks [suite ...] [--only TEXT]` prints a Markdown table for each suite.

A suite is a module of `benchmarks.suites` with a function `cases()` that yields `Case`s. It may
set `ENVIRONMENT`, such as a number of simulated devices, so each runs in a process of its own.
A suite that does not time repeated calls has a function `report(only)`, which prints its table.
"""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys

from benchmarks import suites, timing


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(known):
        parser.error(f"unknown suite {', '.join(sorted(unknown))}")
    chosen = arguments.suites or known
    if len(chosen) > 1:
        command = [sys.executable, "-m", "benchmarks", "--only", arguments.only]
        return max(subprocess.run([*command, name], check=False).returncode for name in chosen)
    suite = importlib.import_module(f"benchmarks.suites.{chosen[0]}")
    os.environ.update(getattr(suite, "ENVIRONMENT", {}))
    print(f"\n## {chosen[0]}\n\n{timing.machine()}\n")
    if hasattr(suite, "report"):
        suite.report(arguments.only)
    else:
        timing.report(case for case in suite.cases() if arguments.only in case.name)
    return 0


if __name__ == "__main__":
    sys.exit(main())
