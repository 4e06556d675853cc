"""The command line of the benchmarks: `python -m benchmarks GROUP NAME [ARGUMENT ...]`."""

import argparse
import sys
from importlib import import_module
from pkgutil import iter_modules

GROUPS = ("speed", "validation", "coverage")


def main() -> None:
    """Run the `main` of the module benchmarks.GROUP.NAME, which reads the remaining arguments."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    subparsers = parser.add_subparsers(dest="group", required=True)
    for group in GROUPS:
        package = import_module(f"benchmarks.{group}")
        names = [module.name for module in iter_modules(package.__path__)]
        subparsers.add_parser(group, help=package.__doc__).add_argument("name", choices=names)
    arguments = parser.parse_args(sys.argv[1:3])
    del sys.argv[1:3]
    import_module(f"benchmarks.{arguments.group}.{arguments.name}").main()


if __name__ == "__main__":
    main()
