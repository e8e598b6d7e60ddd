"""The listings and pictures of `attnrewrite inspect`."""

import json
import re
from itertools import combinations
from xml.etree import ElementTree

import pytest

from tests.helpers import run_cli
from tests.tiny_models import tiny_config

PLAN = ["--plan", "streaming", "--set", "window.size=[[8, 200], 100]", "--set", "kv.format=int4"]
CONSTANTS = {"None", "True", "False", "inf", "torch", "cpu", "h", "q", "k", "score"}


def undefined_names(lines):
    defined, missing = set(CONSTANTS), set()
    for line in (line.lstrip("+- ") for line in lines if line and not line.startswith("#") and "no change" not in line):
        name, _, call = line.partition(" = ") if re.match(r"\w+ = ", line) else ("", "", line)
        operands = re.sub(r"<[^>]*>|'[^']*'|  \w+\[.*\]$", "", call)
        missing |= set(re.findall(r"(?<![\w.])[A-Za-z_]\w*(?![\w(=\[])", operands)) - defined
        defined.add(name)
    return missing


def test_the_check_for_names_sees_one_that_is_missing():
    assert undefined_names(["a = <x>  f32[N]", "+ b = add(a, c, alpha=2)  f32[N]"]) == {"c"}


@pytest.fixture(scope="module")
def shown(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    source = "from attnrewrite.passes import MaskMod\npasses = [MaskMod(lambda b, h, q, k: k % 2 == 0)]"
    (folder / "own.py").write_text(source)
    views = ["--captured", "--diff", "--mask", "--length", 4, "--svg", folder / "layer.svg", "--json"]
    outcome = run_cli("inspect", model_folder, *PLAN, "--passes", folder / "own.py", *views)
    return json.loads(outcome.out), ElementTree.parse(folder / "layer.svg").getroot()


@pytest.mark.parametrize("view", ["captured", "diff"])
def test_every_name_is_defined_before_it_is_used(shown, view):
    assert len(shown[0][view]) > 30 and not undefined_names(shown[0][view])


def test_the_captured_graph_has_torchs_ops_and_none_of_ours(shown):
    text = "\n".join(shown[0]["captured"])
    assert "# in model.layers.0.self_attn" in text and "scaled_dot_product_attention(" in text and "rope(" not in text


def test_the_mask_of_a_users_pass_is_drawn(shown):
    assert [line.split()[1][::2] for line in shown[0]["mask"][1:]] == ["█···", "█···", "█·█·", "█·█·"]


def test_the_picture_has_both_graphs_under_the_names_of_the_diff_and_no_box_hides_another(shown):
    content, svg = shown
    before, after = svg.findall("{*}g")
    names = [{text.text for text in panel.findall("{*}text[@font-weight]")} for panel in (before, after)]
    assert "expand_heads" in names[0] - names[1] and {"encode", "append"} <= names[1] - names[0]
    assert all(re.search(rf"\b{name}\b", "\n".join(content["diff"])) for name in names[0])
    boxes = [[int(box.get(key)) for key in ("x", "y", "width")] for box in after.findall("{*}rect")]
    assert all(
        y != other_y or abs(x - other_x) >= width for (x, y, width), (other_x, other_y, _) in combinations(boxes, 2)
    )


def test_a_refused_model_shows_its_graph(tmp_path):
    tiny_config("doge").save_pretrained(tmp_path)
    refused = run_cli("inspect", tmp_path, "--captured", "--diff", "--module", "model.layers.1.self_attn")
    assert refused.code == 2 and "`inspect --captured` prints the graph" in refused.err
    assert "layers.1.self_attn.dt_proj" in refused.out and not undefined_names(refused.out.splitlines())
    assert (
        "Did you mean model.layers.1.mlp?"
        in run_cli("inspect", tmp_path, "--captured", "--module", "model.layers.1.mpl").err
    )
