"""A reply as text, decoded under the checkpoint's generation settings."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers import StoppingCriteriaList

from attnrewrite.cache.cache import Cache
from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.errors import InputError
from attnrewrite.generation.decoding import Decoding, check_one_sequence
from attnrewrite.generation.generator import Generator
from attnrewrite.hf.endings import Ending
from attnrewrite.hf.settings import check_sizes, reading_settings
from attnrewrite.hf.text import Decoder, Message, message
from attnrewrite.markup.reading import Reading
from attnrewrite.markup.replies import Content, Thought, events_of, read_whole

ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1, "prompt_lookup_num_tokens": None}


class Reply:
    """What the model says after `prompt`. `settings` override the checkpoint's, and must hold `max_new_tokens`.

    With `continues_text`, the reply keeps a leading space that it would lose as a text of its own.
    """

    def __init__(
        self,
        model: Generator,
        tokenizer: Any,
        prompt: list[int],
        ending: Ending,
        settings: dict[str, Any],
        continues_text: bool = False,
        reading: Reading | None = None,
    ) -> None:
        if not prompt:
            raise InputError("the prompt is empty: the tokenizer makes no tokens of it")
        self.model = model
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.ending = ending
        self.continues_text = continues_text
        self.reading = reading
        self.tokens: list[int] = []
        """What has been said so far, with the end token once that has come."""

        settings = settings | ONE_SEQUENCE
        self.processors = settings.pop("logits_processor", None)
        # Processors index the logits with these, and a tokenizer may know more tokens than its model.
        ends = [token for token in ending.tokens if 0 <= token < model._vocabulary]
        settings |= {"eos_token_id": ends or None, "stop_strings": ending.stop_strings or None}
        with reading_settings():
            self.config = config = model._prepare_generation_config(None, **settings)[0]
            check_sizes(lambda name: getattr(config, name, None), 1, len(prompt))
            check_one_sequence(config)
            if config.token_healing:
                raise InputError(
                    "the model's generation_config.json sets token_healing, which would strip the prompt of its "
                    "special tokens. Remove it there."
                )
            config.max_length = len(prompt) + config.max_new_tokens
            if config.min_new_tokens is not None:
                config.min_length = len(prompt) + config.min_new_tokens

    def pieces(self, cache: Cache, cached: int = 0, image_spans: Sequence[ImageSpan] = ()) -> Iterator[str | Thought]:
        """The text as it comes. `cache` holds the first `cached` tokens of the prompt."""
        texts, has_reasoned = self._texts(self._decoded(cache, cached, image_spans)), False
        if self.reading is None:
            yield from texts
            return
        for event in events_of(self.reading.reader(), texts):
            if isinstance(event, Content):
                yield from [Thought("\n")] * has_reasoned + [event.text]
            elif isinstance(event, Thought):
                yield event
            has_reasoned = isinstance(event, Thought)

    def as_message(self) -> Message:
        """What has been said so far, as the turn of a talk."""
        said = [token for token in self.tokens if token not in self.ending.tokens]
        if self.reading:
            whole = read_whole(self.reading.reader(), self._texts(said))
            return message("assistant", whole.content) | (
                {"reasoning_content": whole.reasoning} if whole.reasoning else {}
            )
        text = self.tokenizer.decode(said, skip_special_tokens=True)
        if closing := self.ending.closing_text:
            text = text.partition(closing)[0].removeprefix(self.ending.opening_space)
        return message("assistant", text)

    def _texts(self, tokens: Iterable[int]) -> Iterator[str]:
        closing, dropped = self.ending.closing_text, self.reading.dropped if self.reading else ()
        decoder = Decoder(self.tokenizer, self.prompt if self.continues_text else (), special=bool(self.reading))
        held = ""
        for token in tokens:
            held += "" if token in dropped else decoder.add(token)
            if closing and closing in held:
                yield held.partition(closing)[0]
                return
            # Text that could be the start of the closing text waits.
            waits = next((n for n in range(len(closing), 0, -1) if held.endswith(closing[:n])), 0)
            yield held[: len(held) - waits]
            held = held[len(held) - waits :]
        yield held + decoder.flush()

    def _decoded(self, cache: Cache, cached: int, image_spans: Sequence[ImageSpan]) -> Iterator[int]:
        prompt = torch.tensor([self.prompt])
        decoding = Decoding(
            self.model, self.config, prompt, cache, cached=cached, processors=self.processors, image_spans=[image_spans]
        )
        with reading_settings():
            criteria = self.model._get_stopping_criteria(self.config, StoppingCriteriaList(), self.tokenizer)
        while True:
            token = decoding.choose()
            self.tokens.append(int(token))
            if self.tokens[-1] in self.ending.tokens:
                return
            yield self.tokens[-1]
            decoding.append(token)
            done = criteria(decoding.history, None)
            # Ranks have clocks of their own.
            if done if self.config.max_time is None else self.model._agreed(done.long()):
                return
