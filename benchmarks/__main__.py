"""Remake docs/benchmarks.md: `python -m benchmarks [NAME ...] [--print]`.

Each `bench_NAME.py` has a docstring (a title, then the method) and `measure()`, which yields rows.
"""

import argparse
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

DIRECTORY = Path(__file__).parent
PAGE = DIRECTORY.parent / "docs" / "benchmarks.md"
HEADING = """# Benchmarks

`python -m benchmarks [NAME ...]` remakes this page, or the named sections of it. It needs the
`benchmarks` extra and the [outside test data](development.md). Peers run beside mtdist in one run.
Times vary from run to run, so read the ratios. Phantoms and implanted polyps are not clinical
evidence.
"""


def describe_machine():
    import numpy  # noqa: F401
    from threadpoolctl import threadpool_info

    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    blas = next(pool for pool in threadpool_info() if pool["user_api"] == "blas")
    return (
        f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}, Python "
        f"{platform.python_version()}, {blas['internal_api']} {blas.get('architecture', '')}"
    )


def make_section(name):
    module = import_module(f"benchmarks.bench_{name}")
    title, _, method = module.__doc__.strip().partition("\n")
    lines = [
        f"## {title.rstrip('.')}\n\n{method.strip()}\n",
        f"`python -m benchmarks {name}`, on {describe_machine()}.\n",
        "| work | mtdist | peer | result | target | met |\n|---|---|---|---|---|---|",
    ]
    for row in module.measure():
        met = "" if row.met is None else "yes" if row.met else "**no**"
        lines.append(
            f"| {' | '.join([row.work, row.measured, row.peer, row.result, row.target, met])} |"
        )
        print(lines[-1], flush=True)
    return "\n".join(lines) + "\n"


def main():
    all_names = sorted(path.stem.removeprefix("bench_") for path in DIRECTORY.glob("bench_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(all_names))
    parser.add_argument("--print", action="store_true", help="leave the page as it is")
    arguments = parser.parse_args()
    for name in arguments.names or all_names:
        # A process each, so that one peer's thread pools and memory do not touch the next.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            text = pool.submit(import_module("benchmarks.__main__").make_section, name).result()
        if not arguments.print:
            parts = re.split(r"\n<!-- (\w+) -->\n", PAGE.read_text() if PAGE.exists() else "")
            sections = dict(zip(parts[1::2], parts[2::2], strict=True)) | {name: text}
            body = "".join(
                f"\n<!-- {key} -->\n{sections[key]}" for key in all_names if key in sections
            )
            PAGE.write_text(HEADING + body)


if __name__ == "__main__":
    main()
