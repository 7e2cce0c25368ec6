import pytest
import torch
from torch import nn

from attacks.toys import L2, LINF, inputs, network, predictions
from robust_transfer import evaluate
from robust_transfer.evaluation.search import AUDITED_ROWS

X, MODEL = inputs(100), network()
Y = predictions(MODEL, X)
Y[:10] = (Y[:10] + 1) % 3
SMALL = {**LINF, "eps": 0.02}


def test_named_attacks_see_every_row_so_they_can_be_ranked():
    report = evaluate(MODEL, X, Y, threat=SMALL, attacks=["pgd", "fgsm", "none"])
    alone = evaluate(MODEL, X, Y, threat=SMALL, attacks=["fgsm"])
    pgd, fgsm, none = report.attacks
    assert [record.rows for record in report.attacks] == [100] * 3
    assert pgd.successes >= fgsm.successes == alone.broken.sum() - 10 > none.successes == 0
    assert (pgd.forward_passes, pgd.gradient_passes, fgsm.gradient_passes) == (1100, 1000, 100)


def test_a_cascade_skips_wrong_certified_and_broken_rows():
    report = evaluate(MODEL, X, Y, threat=SMALL)
    first, second, _ = report.attacks
    undecided = 90 - int(report.certified.sum())
    assert report.certified.sum() > AUDITED_ROWS
    assert first.rows == undecided + AUDITED_ROWS
    assert second.rows == undecided - first.successes
    assert sum(record.successes for record in report.attacks) == report.broken.sum() - 10


def test_the_search_for_a_high_loss_is_recorded_too():
    report = evaluate(MODEL, X, Y, threat=SMALL, loss="cross_entropy", certifiers=[])
    long = {"name": "apgd", "steps": 50}
    reference = evaluate(MODEL, X, Y, threat=SMALL, loss="cross_entropy", attacks=[long])
    records = report.loss_attacks + report.attacks
    assert report.attacks[0].rows == 90 - report.loss_attacks[0].successes
    assert sum(record.successes for record in records) == report.broken.sum() - 10
    assert report.attacked_loss == pytest.approx(reference.attacked_loss, rel=1e-4)


def test_later_stages_leave_the_rows_that_have_reached_their_certified_loss():
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1))
    weights = {"0.weight": [[1.0], [1.0]], "0.bias": [0.0, 0.0], "2.weight": [[2.0, -1.0]]}
    model.load_state_dict({k: torch.tensor(v) for k, v in {**weights, "2.bias": [0.0]}.items()})
    # It computes relu(x), and its bounds are loose only for the rows at the kink.
    x, y = torch.tensor([[0.0]] * 5 + [[3.0]] * 7), torch.tensor([1] * 12)
    report = evaluate(model, x, y, threat={"name": "linf", "eps": 1.0}, loss="logistic")
    assert [record.rows for record in report.loss_attacks] == [12, 5]
    worst = nn.functional.softplus(-(x[:, 0] - 1).relu())
    assert report.losses["attacked"].tolist() == pytest.approx(worst.tolist(), rel=1e-4)


def test_square_spends_no_query_on_features_that_are_fixed():
    x = torch.rand(4, 50, generator=torch.Generator().manual_seed(0))
    model, y = nn.Linear(50, 1), torch.ones(4, dtype=torch.long)
    model.load_state_dict({"weight": torch.ones(1, 50), "bias": torch.ones(1)})

    def search(scale):
        threat = {"name": "linf", "eps": 0.1, "scale": scale}
        attacks = [{"name": "square", "queries": 200}]
        return evaluate(model, x, y, threat=threat, attacks=attacks, certifiers=[])

    every, one = search([1] * 50), search([0] * 25 + [1] + [0] * 24)
    assert one.attacks[0].forward_passes < every.attacks[0].forward_passes / 4
    assert torch.allclose(one.adversarial[:, 25], x[:, 25] - 0.1, atol=1e-6)


def test_thorough_spends_more():
    def cost(thorough):
        attacks = [{"name": "auto", "thorough": thorough}]
        report = evaluate(MODEL, X[:20], Y[:20], threat=SMALL, attacks=attacks, certifiers=[])
        return sum(record.forward_passes for record in report.attacks), report.attacked_error

    quick, thorough = cost(False), cost(True)
    assert thorough[0] > 10 * quick[0] and thorough[1] >= quick[1]


def test_a_linear_model_with_its_own_forward_is_attacked_exactly():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 3)

        def forward(self, x):
            return self.layer((x.flatten(1) - 0.5) / 0.3)

    report = evaluate(Own(), X, Y, threat=SMALL, certifiers=[])
    assert [record.name for record in report.attacks] == ["exact_linear"]


def test_a_union_finds_the_errors_of_its_members():
    members = [SMALL, {**L2, "eps": 0.07}]
    apart = [evaluate(MODEL, X, Y, threat=threat, certifiers=[]).broken for threat in members]
    union = evaluate(MODEL, X, Y, threat={"name": "union", "threats": members}, certifiers=[])
    assert (union.broken != (apart[0] | apart[1])).sum() <= 1  # the restarts draw other starts
    assert union.diagnostics == ()


@pytest.mark.parametrize("form", ["float64", "uint8", "channels_last"])
def test_other_forms_of_the_same_rows_give_the_same_errors(form):
    pixels = (X * 255).to(torch.uint8)
    usual = evaluate(MODEL, pixels / 255, Y, threat=SMALL, certifiers=[])
    x = {
        "float64": pixels.double() / 255,
        "uint8": pixels,
        "channels_last": (pixels / 255).contiguous(memory_format=torch.channels_last),
    }[form]
    model, before = network().double() if form == "float64" else MODEL, x.clone()
    assert torch.equal(evaluate(model, x, Y, threat=SMALL, certifiers=[]).broken, usual.broken)
    assert torch.equal(x, before)


def test_many_classes_are_certified_a_few_rows_at_a_time():
    sizes = []

    class Measuring:
        def lower_bounds(self, problem):
            sizes.append(problem.specification.numel())
            return torch.full_like(problem.enough, -torch.inf)

    model, x = torch.nn.Linear(4, 100), torch.eye(250, 4)
    threat = {"name": "linf", "eps": 0.1}
    y = torch.arange(250) % 100
    evaluate(model, x, y, threat=threat, attacks=[], certifiers=[Measuring()], loss="cross_entropy")
    assert sum(sizes) == 250 * 99 * 100 and max(sizes) <= 2**21
