"""Score a compiled model and its original in lm-evaluation-harness: python examples/lm_eval_local.py [MODEL] [PLAN]

Needs `pip install lm-eval`. The task is defined here, so no data set is downloaded.
"""

import sys
from typing import Any

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi"}


def score(model: Any, tokenizer: Any) -> dict[str, float]:
    rows = datasets.Dataset.from_dict({"country": list(CAPITALS), "city": list(CAPITALS.values())})
    task = {
        "task": "capitals",
        "custom_dataset": lambda **_: {"test": rows},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_target": " {{city}}",
        "metric_list": [
            {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
            {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False},
        ],
    }
    harness = HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=3)
    results = lm_eval.simple_evaluate(harness, tasks=[task], bootstrap_iters=0)["results"]["capitals"]
    return {metric: results[f"{metric},none"] for metric in ("acc", "perplexity")}


name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
original = score(model, tokenizer)
compiled = score(attnrewrite.compile(model, sys.argv[2] if len(sys.argv) > 2 else None), tokenizer)
print(f"original {original}\ncompiled {compiled}")
