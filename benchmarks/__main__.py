"""`python -m benchmarks NAME [--json]`: time Wardsum and its peers in one run."""

import argparse
import contextlib
import importlib
import json
import os
import pkgutil
import platform
import re
import sys
from pathlib import Path

import rich


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = [module.name.replace("_", "-") for module in modules if module.name[0] != "_"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=names)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    name = parser.parse_args(sys.argv[1:2]).name
    benchmark = importlib.import_module(f"benchmarks.{name.replace('-', '_')}")
    if hasattr(benchmark, "add_options"):
        benchmark.add_options(parser)
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        result = {"cpu": processor(), "cores": os.cpu_count(), **benchmark.run(arguments)}
    if arguments.json:
        print(json.dumps(result))
    else:
        rich.print(result)


if __name__ == "__main__":
    main()
