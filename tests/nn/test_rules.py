"""Layer rules: the built-in ones and a plugin's, and the checks that find a wrong one."""

import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

from awkward import Wrap, grid
from robust_transfer import evaluate
from robust_transfer.conformance.layer import check_layer
from robust_transfer.errors import PluginError
from robust_transfer.nn import Curve, ElementwiseRule, as_graph, rules, unknown_layers
from robust_transfer.registry import discover

pytestmark = pytest.mark.usefixtures("own_layer_rules")


@pytest.mark.parametrize("name", rules.BUILT_IN)
def test_every_built_in_rule_holds_at_many_points(name):
    torch.manual_seed(0)
    assert "linear bounds, Lipschitz" in check_layer(rules.BUILT_IN[name](), None)


@pytest.mark.parametrize(
    ("curve", "complaint"),
    [
        (Curve(1.0, 0.5, (-1.2784645428,)), "slope|Lipschitz|linear bounds"),
        (Curve(1.1, 0.4, (-1.2784645428,)), "curvature|linear bounds"),
        (Curve(1.1, 0.5, ()), "interval|turns"),
    ],
)
def test_a_wrong_fact_about_a_curve_is_found(curve, complaint):
    class Wrong(ElementwiseRule):
        module = nn.SiLU

        def curve(self, layer):
            return curve

    torch.manual_seed(0)
    with pytest.raises(PluginError, match=complaint):
        check_layer(Wrong(), None)


def plugin(text):
    Path("rule.py").write_text(
        "import torch\nfrom torch import nn\nfrom robust_transfer import hookimpl\n"
        f"from robust_transfer.nn import *\n{textwrap.dedent(text)}\n"
        "@hookimpl\ndef register_layers():\n    return {'mine': Mine}\n"
    )
    return "rule.py"


SINE = """
class Mine(ElementwiseRule):
    function = torch.sin
    def curve(self, layer):
        return Curve(slope=1, curvature=1)
"""
BUMP = """
def bump(x, width=1.0):
    return (-(x / width).square()).exp()
class Mine(ElementwiseRule):
    function = bump
    arguments = ("width",)
    example_settings = {"width": 0.5}
    def curve(self, layer):
        return Curve(0.86 / layer.width, 2 / layer.width**2, breaks=(0.0,))
"""
ABSOLUTE = """
class Absolute(nn.Module):
    def forward(self, x):
        return x.abs()
class Mine(LayerRule):
    module = Absolute
    def interval(self, layer, box):
        middle = box.centre.abs()
        return Box.between(layer(box.clean), (middle - box.radius).relu(), middle + box.radius)
"""
USES = {
    SINE: lambda rule: lambda z: z.sin(),
    BUMP: lambda rule: lambda z: rule.function(z, width=0.5),
    ABSOLUTE: lambda rule: rule.module(),
}


@pytest.mark.parametrize("text", USES, ids=["torch's function", "own function", "intervals only"])
def test_a_plugins_rule_certifies_a_forward_that_uses_it(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rule = discover([plugin(text)]).find("layer", "mine")
    torch.manual_seed(0)
    check_layer(rule(), None)
    activation, x = USES[text](rule), torch.randn(80, 2)
    layers = nn.ModuleList([nn.Linear(2, 6), nn.Linear(6, 3)])
    model = Wrap(layers, lambda m, x: m[1](activation(3 * m[0](x))))
    y = model(x).argmax(1)
    robust = torch.stack([model(p.float()).argmax(1) == y for p in grid(x, 0.05, 9)]).all(0)
    report = evaluate(model, x, y, threat={"name": "linf", "eps": 0.05}, plugins=["rule.py"])
    assert not robust.all() and not (report.certified & ~robust).any()
    assert report.certified.sum() > 0.7 * robust.sum()
    assert not unknown_layers(as_graph(model, x))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("class Mine(ElementwiseRule):\n    module = nn.Mish", "lacks curve"),
        (
            "class Mine(LayerRule):\n    def interval(self, layer, box): ...",
            "`module` or `function`",
        ),
        (ABSOLUTE.replace("nn.Module", "nn.Linear"), "is for a Linear"),
    ],
)
def test_an_unusable_rule_is_refused_with_the_reason(text, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert complaint in " ".join(discover([plugin(text)]).problems)
