"""Greedy generation from an ONNX export, with only onnxruntime, numpy and tokenizers.

attnrewrite export HuggingFaceTB/SmolLM2-135M-Instruct --plan streaming --out smol
python examples/onnx_generate.py smol "The capital of France is"
"""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

CHUNK = 256
"""A long prompt goes in pieces, since a call's memory grows with its tokens times the cache's slots."""


class Model:
    """One sequence and its cache."""

    def __init__(self, folder: Path) -> None:
        self.manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        if self.manifest["version"] not in (1, 2) or self.manifest["format"] != "onnx":
            raise ValueError(f"{folder} is not an ONNX export with a manifest of version 1 or 2")
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
        self.length, self.cache = 0, {}
        inputs = {port["name"]: port for port in self.manifest["inputs"]}
        for entry in self.manifest["cache"]:
            port = inputs[entry["input"]]
            _, heads, _, size = port["shape"]
            self.cache[entry["input"]] = np.zeros((1, heads, 0, size), port["dtype"])
        self.states = self.manifest.get("states", [])
        for entry in self.states:
            port = inputs[entry["input"]]
            self.cache[entry["input"]] = np.zeros((1, *port["shape"][1:]), port["dtype"])

    def feed(self, ids: list[int]) -> np.ndarray:
        """Append tokens, and return the logits that follow the last."""
        entries, length = self.manifest["cache"], self.length + len(ids)
        if length > (self.manifest["max_length"] or length):
            raise ValueError(f"the export holds {self.manifest['max_length']} tokens, and {length} are needed")
        for entry in entries:
            bucket = next((bucket for bucket in self.manifest["buckets"] if bucket >= length), entry["capacity"])
            past = self.cache[entry["input"]]
            if missing := min(bucket, entry["capacity"]) - past.shape[2]:
                self.cache[entry["input"]] = np.pad(past, [(0, 0), (0, 0), (0, missing), (0, 0)])
        inputs = {
            "input_ids": [ids],
            "input_lengths": [len(ids)],
            "past_lengths": [self.length],
            "logit_columns": [[len(ids) - 1]],
        }
        logits, *present = self.session.run(
            ["logits", *(entry["output"] for entry in entries + self.states)],
            {name: np.array(value, np.int64) for name, value in inputs.items()} | self.cache,
        )
        self.length, self.cache = length, dict(zip(self.cache, present, strict=True))
        return logits[0, 0]

    def generate(self, prompt: list[int]) -> Iterator[int]:
        if not prompt:
            raise ValueError("the prompt is empty")
        for first in range(0, len(prompt), CHUNK):
            logits = self.feed(prompt[first : first + CHUNK])
        while True:
            token = int(logits.argmax())
            yield token
            logits = self.feed([token])


def until_the_end(tokens: Iterator[int], manifest: dict, tokenizer: Tokenizer) -> list[int]:
    """The tokens before an end token, or up to the one that completes a stop string."""
    said = []
    for token in tokens:
        if token in manifest["eos_token_ids"]:
            break
        said.append(token)
        if any(stop in tokenizer.decode(said, skip_special_tokens=False) for stop in manifest.get("stop_strings", ())):
            break
    return said


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with an ONNX export.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()
    try:
        tokenizer = Tokenizer.from_str((options.folder / "tokenizer.json").read_text(encoding="utf-8"))
        model = Model(options.folder)
        tokens = islice(model.generate(tokenizer.encode(options.prompt).ids), options.max_new_tokens)
        print(tokenizer.decode(until_the_end(tokens, model.manifest, tokenizer)))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
