"""The rivals of `tables.py`: a few lines of scikit-learn, each with its exact worst case.

They get the same encoded rows as the product, standardised on the sources. Every penalty is
chosen by cross-validation on the rows that the model learns from.
"""

import warnings

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import KFold

from robust_transfer.contracts import Task, Tasks

STRENGTHS = (100.0, 10.0, 1.0, 0.1)
"""1 / C in logistic regression."""
ALPHAS = np.logspace(-2, 4, 13)


def rivals(tasks: Tasks, budgets: np.ndarray) -> dict[str, float]:
    """Each rival's robust test error, or its robust RMSE. `budgets` has one entry a column."""
    classes = tasks.train.classes

    def arrays(task: Task) -> tuple[np.ndarray, np.ndarray]:
        x, y = task.x.double().numpy(), task.y.numpy()
        if classes is None:
            return x, y.astype(float)
        y = np.array([classes.index(c) if c in classes else -1 for c in task.classes])[y]
        return x[y >= 0], y[y >= 0]

    source_x, source_y = (np.concatenate(p) for p in zip(*map(arrays, tasks.sources), strict=True))
    mean, deviation = source_x.mean(axis=0), source_x.std(axis=0)
    deviation[(deviation < 1e-9) | np.isin(source_x, (0, 1)).all(axis=0)] = 1

    def encoded(x: np.ndarray) -> np.ndarray:
        return np.c_[(x - mean) / deviation, np.ones(len(x))]

    (x, y), (test_x, test_y) = arrays(tasks.train), arrays(tasks.test)
    everything = encoded(np.r_[source_x, x]), np.r_[source_y, y]
    with warnings.catch_warnings(action="ignore"):
        fit = regressions if classes is None else lambda *a: classifiers(*a, len(classes))
        models = fit(encoded(x), y, *everything)
    radii = np.r_[budgets / deviation, 0]
    return {name: worst_case(w, encoded(test_x), test_y, radii) for name, w in models.items()}


def worst_case(weights: np.ndarray, x: np.ndarray, y: np.ndarray, radii: np.ndarray) -> float:
    if weights.ndim == 1:
        return float(np.sqrt(np.mean((abs(x @ weights - y) + abs(weights) @ radii) ** 2)))
    outputs, rows = x @ weights.T, np.arange(len(y))
    margins = outputs[rows, y, None] - outputs - (abs(weights[:, None] - weights) @ radii)[y]
    margins[rows, y] = np.inf
    return float(np.mean(margins.min(axis=1) <= 0))


def regressions(x: np.ndarray, y: np.ndarray, all_x: np.ndarray, all_y: np.ndarray) -> dict:
    def ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        model: Ridge = RidgeCV(ALPHAS).fit(x[:, :-1], y)
        return np.r_[model.coef_, model.intercept_]

    pooled = ridge(all_x, all_y)
    return {
        "constant": np.r_[np.zeros(x.shape[1] - 1), y.mean()],
        "target": ridge(x, y),
        "pooled": pooled,
        "corrected": pooled + ridge(x, y - x @ pooled),
    }


def classifiers(
    x: np.ndarray, y: np.ndarray, all_x: np.ndarray, all_y: np.ndarray, count: int
) -> dict:
    """Weights (classes, columns + 1)."""

    def logistic(x: np.ndarray, y: np.ndarray, strength: float) -> np.ndarray:
        weights = np.zeros((count, x.shape[1]))
        weights[:, -1] = -20  # a class with no row is never predicted
        if len(present := np.unique(y)) == 1:
            weights[present] = 0
            return weights
        model = LogisticRegression(C=1 / strength, max_iter=200, tol=1e-3).fit(x[:, :-1], y)
        found = np.c_[model.coef_, model.intercept_]
        weights[present] = np.r_[0 * found, found] if len(present) == 2 else found
        return weights

    def corrected(x: np.ndarray, y: np.ndarray, strength: float) -> np.ndarray:
        """scikit-learn has no offset, so SciPy fits this one. Its bias is nearly free."""
        penalty = np.r_[np.full(x.shape[1] - 1, strength), 1.0]

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            change = flat.reshape(pooled.shape)
            logs, right = log_softmax(x @ (pooled + change).T, axis=1), np.eye(count)[y]
            value = -(right * logs).sum() + (penalty * change**2).sum() / 2
            return value, ((np.exp(logs) - right).T @ x + penalty * change).ravel()

        found = minimize(objective, np.zeros(pooled.size), jac=True, method="L-BFGS-B", tol=1e-6)
        return pooled + found.x.reshape(pooled.shape)

    def tuned(fit, x: np.ndarray, y: np.ndarray, folds: int) -> np.ndarray:
        def loss(strength: float) -> float:
            return -sum(
                log_softmax(x[b] @ fit(x[a], y[a], strength).T, axis=1)[
                    np.arange(len(b)), y[b]
                ].sum()
                for a, b in KFold(folds, shuffle=True, random_state=0).split(x)
            )

        return fit(x, y, min(STRENGTHS, key=loss))

    pooled = tuned(logistic, all_x, all_y, 2)
    constant = np.zeros_like(pooled)
    constant[np.bincount(y).argmax(), -1] = 1
    return {
        "constant": constant,
        "target": tuned(logistic, x, y, 5),
        "pooled": pooled,
        "corrected": tuned(corrected, x, y, 5),
    }
