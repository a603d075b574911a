"""python -m bench [CASE...]: runs the cases, or all of them, and prints their figures."""

import argparse
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import results
from bench.registry import Case, Run, all_cases

_ROOT = Path(__file__).parent.parent
_OUTPUT = _ROOT / ".bench"


def main() -> int:
    cases = all_cases()
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="cases:\n" + "\n".join(f"  {c.name:<14} {c.summary}" for c in cases.values()),
    )
    parser.add_argument("names", nargs="*", metavar="CASE", help="left out: all")
    parser.add_argument("--scale", type=float, default=1.0, help="below 1: a shorter trial run")
    parser.add_argument("--disk", type=Path, default=_OUTPUT, help="where data is written")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in cases]:
        parser.error(f"no case {unknown[0]}; there are {', '.join(cases)}")
    ran = [_run(cases[name], options.disk, options.scale) for name in options.names or cases]
    return 0 if all(ran) else 1


def _run(case: Case, disk: Path, scale: float) -> bool:
    print(f"\n{case.name}: {case.summary}", flush=True)
    lacking = [program for program in case.programs if not shutil.which(program)]
    if case.root and os.geteuid() != 0:
        lacking.append("root, to make network namespaces")
    if lacking:
        print(f"  skipped: needs {' and '.join(lacking)}")
        return False
    # A trial run leaves the plots in the docs alone.
    plots = _ROOT / "docs" / "plots" if scale == 1 else _OUTPUT
    for directory in disk, plots:
        directory.mkdir(parents=True, exist_ok=True)
    figures = []
    with TemporaryDirectory(dir=disk) as on_disk, TemporaryDirectory(dir="/dev/shm") as in_memory:
        for figure in case.measure(Run(Path(on_disk).resolve(), Path(in_memory), plots, scale)):
            print(f"  {figure}", flush=True)
            figures.append(figure)
    results.save(_OUTPUT / f"{case.name}.json", figures, scale)
    return True


if __name__ == "__main__":
    sys.exit(main())
