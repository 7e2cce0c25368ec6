"""Peak memory of whole A-RERM runs with a Gaussian kernel on 50,000 rows of 20 features.

Each approximation has 512 features. One epoch is enough, since later ones take no more memory.
"""

import resource
import sys
import tempfile

import robust_transfer

CONFIG = {
    "data": {"name": "synthetic", "dimension": 20, "train_size": 50_000, "test_size": 500},
    "threat": {"name": "linf", "eps": 0.01},
    "attack": "fgsm",
    "algorithm": {"name": "arerm", "hypothesis": "kernel", "lam": 1e-4, "target": {"epochs": 1}},
    "evaluation": {"attacks": ["fgsm"], "certifiers": ["lipschitz"]},
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for method in ("nystrom", "random"):
            store = f"tracking.uri=sqlite:///{folder}/mlflow.db"
            result = robust_transfer.run(
                CONFIG, [store, f"algorithm.kernel.approximation={method}"]
            )
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak *= 1 if sys.platform == "darwin" else 1024
            error = result.metrics["target/test/attacked_error"]
            print(
                f"{method:8} attacked error {error:.3f}, peak so far {peak / 1e9:.2f} GB",
                flush=True,
            )
