import pytest
import torch

from attacks.toys import LINF, inputs, network, predictions
from robust_transfer import InputError, evaluate

X, MODEL = inputs(60), network()
Y = predictions(MODEL, X)


def test_a_linear_models_curve_is_the_distribution_of_its_distances():
    model = network(1, linear=True)
    distances = model(X)[:, 0].abs() / (model[-1].weight @ model[1].weight).norm()
    threat, y = {"name": "l2", "eps": 0.2}, predictions(model, X)
    report = evaluate(model, X, y, threat=threat, curve=[0.5, "1/10", 0])
    assert [point.eps for point in report.curve] == [0, 0.1, 0.2, 0.5]
    for point in report.curve:
        exact = int((distances <= point.eps).sum()) / 60
        assert point.attacked_error == point.certified_error == exact
    assert report.attacked_error == report.curve[2].attacked_error


def test_the_curve_never_falls_even_for_an_erratic_attack():
    sizes = torch.linspace(0.09, 0.11, 11).tolist()
    attacks = [{"name": "random", "draws": 1}]
    report = evaluate(MODEL, X, Y, threat=LINF, attacks=attacks, certifiers=[], curve=sizes)
    errors = [point.attacked_error for point in report.curve]
    assert errors == sorted(errors) and errors[0] < errors[-1]
    assert (report.adversarial - X).abs().max() <= 0.1 + 1e-6


def test_the_usual_curve_stops_at_the_width_of_the_domain():
    report = evaluate(MODEL, X, Y, threat={**LINF, "eps": 0.6}, curve=True, loss="hinge")
    assert [point.eps for point in report.curve] == pytest.approx([0, 0.15, 0.3, 0.45, 0.6, 0.9])
    assert report.curve[0].attacked_error == report.clean_error
    assert report.attacked_loss > report.clean_loss


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"curve": [-1]}, "curve: -1"),
        ({"curve": [8]}, "curve: eps 8"),
        ({"curve": ["wide"]}, "curve.0"),
        ({"threat": {**LINF, "eps": 0}}, "above 0"),
        ({"threat": {"name": "transformations", "angles": [10]}}, "scaled"),
        ({"model": network(1), "y": torch.rand(60)}, "tolerance"),
    ],
)
def test_a_curve_that_cannot_be_drawn_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"model": MODEL, "x": X, "y": Y, "threat": LINF, "curve": True, **settings})
