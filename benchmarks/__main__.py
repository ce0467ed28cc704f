"""Time every feature beside its peer, and print the table of docs/performance.md.

    python -m benchmarks [--quick] [GROUP ...]

The rows against lm-eval and nnsight need the extra `peers`. Keep the machine otherwise idle.
"""

import argparse
from importlib import import_module

from benchmarks.timing import print_table

GROUPS = (
    "statistics",
    "measures",
    "commands",
    "import",
    "scaling",
    "standing",
    "steering",
    "patching",
    "ablation",
    "generation",
    "scoring",
    "host",
    "sweep_host",
    "leakage",
    "lm_eval",
    "tasks",
    "replay",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
parser.add_argument("--quick", action="store_true", help="leave out the largest inputs")
arguments = parser.parse_args()
modules = (import_module(f"benchmarks.{group}_speed") for group in arguments.groups or GROUPS)
print_table(row for module in modules for row in module.iter_comparisons(arguments.quick))
