"""Compiles and walks a grammar, in a process of its own. It imports nothing of ours, so that it starts quickly.

A schema can overflow llguidance's stack, or take it minutes. The grammar comes on standard input, and its error goes
to standard output. The arguments are the seconds that it may take, and the number of tokens.
"""

import os
import random
import sys
import threading
import time
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

_STACK_BYTES = 2**20
"""Well below that of any thread that will use the grammar."""
_MEMORY_BYTES = 2**31
_WALKS, _STEPS = 4, 48


class _Bytes:
    """One token for each byte, and others up to `count`, since a grammar may name a token by its id."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, count: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b""] * max(count - 256, 1)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _walk(source: str, count: int) -> None:
    start = LLMatcher(LLTokenizer(TokenizerWrapper(_Bytes(count)), slices=[]), source, log_level=0)
    for seed in range(_WALKS):
        matcher, chance = start.deep_copy(), random.Random(seed)
        for _ in range(_STEPS):
            mask = int.from_bytes(matcher.compute_bitmask()[:32], "little")
            if matcher.is_error():
                sys.stdout.buffer.write(matcher.get_error().encode())
                return
            if not mask:
                break
            matcher.consume_token(chance.choice([byte for byte in range(256) if mask >> byte & 1]))


def main() -> None:
    seconds, count = map(int, sys.argv[1:])
    seconds += round(time.process_time())  # The limit counts the start of Python too.
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limits, and macOS none for memory.
        import resource

        os.nice(19)
        for limit, most in (
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_CPU, seconds),
            (resource.RLIMIT_AS, _MEMORY_BYTES),
        ):
            resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.excepthook = lambda _: os._exit(2)
    threading.Thread(target=_walk, args=(sys.stdin.buffer.read().decode(), count)).start()


if __name__ == "__main__":
    main()
