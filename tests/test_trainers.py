"""transformers' Trainer, TRL and DDP on a compiled model, against the same runs on the original under a dense mask."""

import copy
import logging
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, pipeline

import attnrewrite
from attnrewrite.passes import ScoreMod
from tests.helpers import ROOT, assert_close, byte_tokenizer, gap, random_ids
from tests.tiny_models import tiny_model

WINDOW = {"window": {"size": 6}}
ROWS = Dataset.from_dict({"input_ids": random_ids(8, 20).tolist(), "labels": random_ids(8, 20).tolist()})
OPTIONS = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 2, "bf16": False}
OPTIONS |= {"optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 2, "max_steps": 2}


@pytest.fixture(autouse=True)
def _with_gradients(_without_gradients):
    with torch.enable_grad():
        yield


def pair(**options):
    """A model without a window, and the same weights in one whose own window is the plan's."""
    options = {"num_hidden_layers": 1, "vocab_size": 259, **options}
    return [tiny_model("mistral", sliding_window=size, **options) for size in (None, 6)]


def weights_gap(a, b):
    return max(gap(x.detach(), y.detach()) for x, y in zip(a.parameters(), b.parameters(), strict=True))


def with_a_bias(model):
    table = nn.Parameter(torch.zeros(4, 6))
    return attnrewrite.compile(model, WINDOW, passes=[ScoreMod(lambda s, b, h, q, k: s + table[h, (q - k) % 6])])


def test_the_trainer_trains_evaluates_and_predicts(tmp_path):
    model, windowed = pair()
    before, arguments = copy.deepcopy(model), TrainingArguments(tmp_path, gradient_checkpointing=True, **OPTIONS)
    rows = ROWS.add_column("position_ids", [[*range(8), *range(12)]] * 8)
    ours, theirs = (Trainer(x, arguments, train_dataset=rows) for x in (attnrewrite.compile(model, WINDOW), windowed))
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, abs=1e-4)
    assert weights_gap(model, windowed) < 1e-5 < 1e-3 < weights_gap(model, before)
    assert ours.evaluate(rows)["eval_loss"] == pytest.approx(theirs.evaluate(rows)["eval_loss"], abs=1e-4)
    assert_close(*(torch.tensor(x.predict(ROWS).predictions) for x in (ours, theirs)))


@pytest.mark.parametrize("kind", ["whole", "lora"])
@pytest.mark.first_cases(1)
def test_a_run_resumes_and_saves_what_the_original_would(kind, tmp_path):
    def fresh():
        model = pair(attention_dropout=0.1)[0]
        return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"])) if kind == "lora" else model

    arguments = TrainingArguments(tmp_path / "run", save_steps=1, **OPTIONS)
    fast, resumed = with_a_bias(model := fresh()), with_a_bias(fresh())
    Trainer(fast, arguments, train_dataset=ROWS).train()
    trainer = Trainer(resumed, arguments, train_dataset=ROWS)
    trainer.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    assert weights_gap(fast, resumed) < 1e-6 and fast.pass_parameters[0].abs().max() > 1e-5

    fast.save_pretrained(ours := tmp_path / "ours")
    model.save_pretrained(own := tmp_path / "own")
    added = {x.name for x in ours.iterdir()} - {x.name for x in own.iterdir()}
    assert added == {"attnrewrite_plan.toml", "attnrewrite_passes.safetensors"}
    torch.testing.assert_close(*(load_file(x / next(own.glob("*.safetensors")).name) for x in (ours, own)))
    loaded = (
        PeftModel.from_pretrained(pair()[0], ours) if kind == "lora" else AutoModelForCausalLM.from_pretrained(ours)
    )
    assert attnrewrite.Plan.load(ours / "attnrewrite_plan.toml") == fast.plan
    (again := with_a_bias(loaded)).load_pass_parameters(ours)
    assert_close(again(ids := random_ids(1, 20)).logits, fast.eval()(ids).logits, 1e-5)


def test_trl_packs_and_applies_the_plan(tmp_path):
    trl = pytest.importorskip("trl")
    model, windowed = pair()
    before, texts = copy.deepcopy(model), Dataset.from_dict({"text": ["some text " * (1 + x % 3) for x in range(12)]})
    arguments = trl.SFTConfig(tmp_path, packing=True, max_length=48, **OPTIONS)
    losses = []
    for current in (attnrewrite.compile(model, WINDOW), windowed):
        trainer = trl.SFTTrainer(
            current, arguments, train_dataset=texts, eval_dataset=texts, processing_class=byte_tokenizer()
        )
        losses.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert weights_gap(model, windowed) < 1e-5 < 1e-3 < weights_gap(model, before)
    packed = attnrewrite.compile(before, {"weights": {"format": "int8"}})
    with pytest.raises(attnrewrite.PlanError, match="changes the output head"):
        packed.base_model(random_ids(1, 5))


@pytest.mark.first_cases(0)
def test_two_processes_average_their_gradients():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run([*command, "-m", "tests.data_parallel"], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.count("agrees") == 2, done.stderr[-3000:]


def test_generate_and_pipeline_do_not_complain(caplog):
    fast, logger = attnrewrite.compile(pair()[0]), logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.WARNING, "transformers"):
            fast.generate(random_ids(1, 4), max_new_tokens=2, pad_token_id=0)
            assert pipeline("text-generation", model=fast, tokenizer=byte_tokenizer())("a", max_new_tokens=2)
    finally:
        logger.removeHandler(caplog.handler)
    assert "Compiled" not in caplog.text
