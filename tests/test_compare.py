"""`attnrewrite compare`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from attnrewrite.bench.comparing import contexts_of
from attnrewrite.hf.corpus import built_in_text, token_ids
from tests.choosing import chosen_logits, selecting
from tests.helpers import ROOT, byte_tokenizer, mean_kl, own_logits, run_cli

pytestmark = pytest.mark.usefixtures("capture_each_model_once")
EXAMPLES = ROOT / "examples" / "choosing"


def test_its_figures_are_those_of_the_dense_definitions(model_folder, tmp_path):
    (plan := tmp_path / "$top$.toml").write_text('[select]\npolicy = "top"\nkeep = 24\n')
    others = EXAMPLES / "snapkv_prompt.toml", EXAMPLES / "by_values.py"
    options = "--length", 512, "--contexts", 1, "--plot", tmp_path / "plot.svg", "--json"
    outcome = run_cli("compare", model_folder, plan, *others, *options)
    assert outcome.code == 0, outcome.err
    dense, top, after_the_prompt, own = json.loads(outcome.out)["results"]

    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_folder), byte_tokenizer()
    (context,) = contexts_of(token_ids(built_in_text(), model, tokenizer, 1024), tokenizer, 512, 1)
    assert tokenizer.decode(context.key) in tokenizer.decode(context.prompt)
    assert tokenizer.decode(torch.cat([context.cue, context.passage])) in tokenizer.decode(context.prompt)
    ids, scored = torch.cat([context.prompt, context.sequel]), slice(len(context.prompt), -1)
    expected = own_logits(model, ids[None])[0, scored]
    got = chosen_logits(model, ids, selecting(lambda q, keys: q @ keys.mT, 24))[scored]
    assert len(ids) == 512 and dense["kl"] == 0 and top["kl"] == pytest.approx(mean_kl(expected, got), rel=1e-2)
    perplexity = torch.nn.functional.cross_entropy(got, context.sequel[1:]).exp()
    assert top["perplexity"] == pytest.approx(float(perplexity), rel=1e-2)
    assert top["cache_bytes"] == dense["cache_bytes"] == 512 * 2 * 2 * 32 * 4
    assert after_the_prompt["decode_tokens_per_second"] > 0 and own["plan"].endswith("by_values.py")
    assert (tmp_path / "plot.svg").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--length", "9"], "from 256"),
        (["--plan", "streaming"], "Leave out --plan"),
        (["--text", ROOT / "examples" / "quickstart.py"], "Use a longer text"),
        (["--set", "select.layers=[7]", "--length", 256], "quest.toml: select.layers has layer 7"),
    ],
)
def test_bad_input_is_named(model_folder, arguments, words):
    outcome = run_cli("compare", model_folder, EXAMPLES / "quest.toml", *arguments)
    assert outcome.code == 2 and words in " ".join(outcome.err.replace("│", "").split())
