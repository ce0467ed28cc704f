"""Print the tables of docs/calibration.md.

    python -m benchmarks.calibration {cells,gates} [--trials N] [WORD ...]

Only the rows that contain every WORD are simulated.
"""

import argparse

lazy from benchmarks.calibration.cells import iter_cell_rows
lazy from benchmarks.calibration.gates import iter_gate_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("cells", "gates"))
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    iter_rows = iter_cell_rows if arguments.table == "cells" else iter_gate_rows
    for row in iter_rows(arguments.words, arguments.trials):
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
