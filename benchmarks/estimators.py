"""What the bounds add to a run, in CPU seconds: their estimators, records and figure.

python benchmarks/estimators.py [CONFIG [key=value ...]]
"""

import sys
import tempfile
import time
from unittest import mock

import torch

import robust_transfer
from robust_transfer.experiment.results import findings


def main():
    config, *overrides = sys.argv[1:] or ["quickstart"]
    final_bounds, spans = findings.final_bounds, []

    def timed(*arguments):
        start = time.process_time()
        found = final_bounds(*arguments)
        spans.append((start, time.process_time()))
        return found

    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(findings, "final_bounds", timed),
    ):
        began = time.process_time()
        result = robust_transfer.run(
            config, [*overrides, f"tracking.uri=sqlite:///{folder}/runs.db"]
        )
        ended = time.process_time()
    logged = [bound for bound in result.bounds if bound["theoretical"] is not None]
    measured = sum(bound["empirical"] is not None for bound in logged)
    print(f"{len(logged)} of {len(result.bounds)} bounds logged, {measured} beside a measurement")
    for label, parts, end in (
        ("the run alone", spans[:1], spans[0][1]),
        ("with baselines", spans, ended),
    ):
        cost = sum(stop - start for start, stop in parts)
        rest = end - began - cost
        print(f"{label}: bounds {cost:.1f} s, the rest {rest:.1f} s, added {cost / rest:.0%}")


if __name__ == "__main__":
    main()
