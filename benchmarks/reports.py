"""What its pages add to the quickstart, in CPU time, and how large they are."""

import tempfile
import time

import robust_transfer
from robust_transfer.experiment.running import flow
from robust_transfer.reports import store_page
from robust_transfer.tracking.store import Store


def main() -> None:
    seconds = []

    def timed_page(store: Store, run_id: str) -> None:
        start = time.process_time()
        store_page(store, run_id)
        seconds.append(time.process_time() - start)

    flow.store_page = timed_page
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        result = robust_transfer.run("quickstart", [f"tracking.uri={folder}"])
        total = time.process_time() - start
        with Store(folder).artifact(result.run_id, "report.html") as page:
            size = page.stat().st_size
    print(f"{len(seconds)} pages: {sum(seconds):.2f} of {total:.1f} CPU-seconds")
    print(f"the run's own page: {size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
