#!/usr/bin/env python3
"""Stages each cause of a slow request for real, and prints the causes that stepwatch gave for the misses.

SLOs are set from this machine's own speed. It passes if 95% of the missed requests get the staged cause, under 1% get a
wrong one, under 0.5% of the healthy requests are said to have lost time, and every incident makes some request miss.
Every run counts, and none is repeated. It needs Linux and two idle cores. `tests/vllm/stage.py` does the same on vLLM.

With --quick, as in CI, it passes if four fifths of the incidents are mostly right: a shared machine's own neighbours are a
real cause that spoils a run now and then, and a broken diagnosis spoils many.
"""

import argparse
import sys

from staging import own_engine, python_engine, scoring, watched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scoring.add_arguments(parser)
    parser.add_argument("--engine", choices=["own", "python"], default="own")
    arguments = parser.parse_args()
    table = scoring.Table(arguments.verbose)
    with scoring.machine(arguments):
        if arguments.engine == "own":
            own_engine.stage_all(table, arguments)
        else:
            with python_engine.serving() as engine:
                watched.stage_all(table, arguments, engine)
    sys.exit(not table.report(arguments.quick))


if __name__ == "__main__":
    main()
