"""What `chat` does with each line: the prompt, the commands and the status line."""

import difflib
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from attnrewrite.chat.conversation import Chat, load_chat, save_chat
from attnrewrite.cli.console import note, stderr, table, write
from attnrewrite.cli.generate import write_piece
from attnrewrite.cli.source import Source
from attnrewrite.errors import Error, InputError
from attnrewrite.support.image_files import read_image
from attnrewrite.support.limits import MOST_PROMPT_LENGTH

_COMMAND = re.compile(r"(/[A-Za-z]+)(?: +(.*?))? *")
_EXIT = "/exit"
_HELP = {
    "/help": "Show this list.",
    "/reset": "Forget the talk, and start again.",
    "/save FILE": "Write the talk with its cache.",
    "/load FILE": "Go on from a saved talk.",
    "/image FILE": "Add a picture to your next turn.",
    _EXIT: "End the chat. So does Ctrl-D.",
    "Ctrl-C": "Stop an answer, or clear the line.",
    "Alt-Enter": "Begin a new line. A paste is one turn.",
    "Up, Down": "Go through your earlier turns.",
}


class Talking:
    """Piped lines are all turns, but for /image, and an error in one ends the chat. Someone who types goes on."""

    def __init__(self, chat: Chat, source: Source, images: list[Any], is_typed: bool) -> None:
        self.chat = chat
        self.images = images
        """Those that wait for the next turn."""
        self.is_typed = is_typed
        self.processor = cache(source.load_processor)
        self.commands: dict[str, Callable[[str], None]] = {"/image": self._image} if source.takes_images() else {}
        if is_typed:
            self.commands |= {"/help": self._help, "/reset": self._reset, "/save": self._save, "/load": self._load}

    def typed_lines(self) -> Iterator[str]:
        ask = _prompt([*self.commands, _EXIT])
        note("/help lists the commands. Ctrl-D ends the chat.")
        while True:
            try:
                line = ask()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            if line.rstrip().lower() == _EXIT:
                return
            if line.strip():
                yield line

    def take(self, line: str) -> None:
        found = _COMMAND.fullmatch(line)
        try:
            if found and (self.is_typed or found[1] in self.commands):
                self._command(found[1].lower())(found[2] or "")
            else:
                self._answer(line.strip())
        except Error as error:
            if not self.is_typed:
                raise
            note(f"error: {error}", "red")
        except KeyboardInterrupt:
            note("[stopped]")

    def _command(self, name: str) -> Callable[[str], None]:
        if name not in self.commands:
            close = difflib.get_close_matches(name, [*self.commands, _EXIT], n=1)
            advice = f"Did you mean {close[0]}?" if close else "/help lists them."
            raise InputError(f"there is no command {name}. {advice} To send it as text, put a space before it.")
        return self.commands[name]

    def _answer(self, turn: str) -> None:
        if len(turn) > MOST_PROMPT_LENGTH:
            raise InputError(f"a turn has more than {MOST_PROMPT_LENGTH:,} characters. Split it into several.")
        images, self.images = self.images, []
        began, times = time.perf_counter(), []
        try:
            for piece in self.chat.reply(turn, images, self.processor() if images else None):
                if isinstance(piece, str):  # There is one for each token.
                    times.append(time.perf_counter())
                write_piece(piece)
        except KeyboardInterrupt:
            stderr.print(" [stopped]", style="dim", end="")
        write("\n")
        if self.is_typed and times:
            self._print_status(times[0] - began, (len(times) - 1) / max(times[-1] - times[0], 1e-9))

    def _print_status(self, first_seconds: float, rate: float) -> None:
        assert self.chat.latest is not None
        reply, memory = self.chat.latest[1], self.chat.memory
        seen = len(reply.prompt) + len(reply.tokens)
        kept = min(seen, memory.sinks + memory.reach)
        note(f"[{seen:,} tokens seen, {kept:,} kept | first in {first_seconds:.1f} s, then {rate:.1f} tokens/s]")

    def _help(self, _: str) -> None:
        rows = table("", "")
        rows.show_header = False
        for usage, meaning in _HELP.items():
            if not usage.startswith("/") or usage.split()[0] in (*self.commands, _EXIT):
                rows.add_row(usage, meaning)
        stderr.print(rows)

    def _reset(self, _: str) -> None:
        self.chat.restart()
        self.images = []
        note("The talk is forgotten.")

    def _image(self, name: str) -> None:
        self.images.append(read_image(_path("/image", name)))

    def _save(self, name: str) -> None:
        save_chat(self.chat, self._file_of_one_process("/save", name))
        note(f"Saved {len(self.chat.talk)} turns to {name}.")

    def _load(self, name: str) -> None:
        load_chat(self.chat, self._file_of_one_process("/load", name), self.processor)
        note(f"Loaded {len(self.chat.talk)} turns from {name}.")

    def _file_of_one_process(self, command: str, name: str) -> Path:
        if self.chat.fast.plan.parallel.tensor > 1:
            raise InputError(f"{command} needs the whole cache in one process, so it does not work with [parallel]")
        return _path(command, name)


def _path(command: str, name: str) -> Path:
    if not name:
        raise InputError(f"{command} needs the name of a file")
    return Path(name[1:-1] if len(name) > 2 and name[0] == name[-1] in "'\"" else name)


def _prompt(commands: list[str]) -> Callable[[], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        [("bold", "> ")],
        prompt_continuation="  ",
        key_bindings=keys,
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(sys.stderr),
    )
    return session.prompt
