"""One request to the engine on SmolLM2 in float32, with its default drafts and with none, in turns."""

import statistics
import time
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, TURNS = 96, 5
PASSAGE = " ".join(topics["objects"].split()[:110])
COPYING = f"Text: {PASSAGE}\n\nThe same text again: {' '.join(PASSAGE.split()[:3])}"
STORY = "The lighthouse keeper had not seen a ship for eleven years when"
REQUESTS = {
    "copies a passage": attnrewrite.Request(COPYING, max_tokens=TOKENS, temperature=0, ignore_eos=True),
    # Sampled, since a greedy story soon repeats itself.
    "writes freely": attnrewrite.Request(STORY, max_tokens=TOKENS, temperature=1, seed=0, ignore_eos=True),
}


def decoded(engine: attnrewrite.Engine, request: attnrewrite.Request) -> tuple[float, list[int]]:
    """The tokens a second after the first piece, and all the tokens."""
    pieces = engine.stream(request)
    first, began = next(pieces).tokens, time.perf_counter()
    rest = [token for piece in pieces for token in piece.tokens]
    return len(rest) / (time.perf_counter() - began), first + rest


fast = attnrewrite.compile(AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"))
tokenizer = AutoTokenizer.from_pretrained(NAME)


def turn(drafts: int | None) -> list[tuple[float, list[int]]]:
    """One engine at a time, since the idle threads of another would slow it."""
    with attnrewrite.Engine(fast, tokenizer, "64MiB", drafts=drafts) as engine:
        list(engine.generate([attnrewrite.Request("a b c " * 8, max_tokens=8, ignore_eos=True)]))
        return [decoded(engine, request) for request in REQUESTS.values()]


turns = [(turn(None), turn(0)) for _ in range(TURNS)]
print("| the request | tokens/s with drafts | without | ratio |\n|---|---|---|---|")
for index, name in enumerate(REQUESTS):
    pairs = [(drafted[index], plain[index]) for drafted, plain in turns]
    assert all(drafted[1] == plain[1] for drafted, plain in pairs), "drafts changed the answer"
    rates = [(drafted[0], plain[0]) for drafted, plain in pairs]
    ours, plain_rate = map(statistics.median, zip(*rates, strict=True))
    print(f"| {name} | {ours:.1f} | {plain_rate:.1f} | {statistics.median(a / b for a, b in rates):.2f} |")
