"""Reads the blocks of the manual's pages, and follows them as a user would."""

import re
import runpy
import shlex
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import attnrewrite
from attnrewrite.analysis.recognize import ENTRY_POINTS
from tests.helpers import ROOT, random_ids, run_cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TYPED = "Name a colour.\n"
"""What a command finds on its standard input."""
_BLOCK = re.compile(r"^(<!-- Not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(page):
    """Those that can run. A block of `text` is what something prints."""
    found = _BLOCK.findall(page.read_text())
    return [Block(language, text) for excuse, language, text in found if not excuse and language != "text"]


def without_blocks(page):
    return _BLOCK.sub("", page.read_text())


class Reader(ExitStack):
    """Follows one page in the working folder. `model` is what its plans are compiled on."""

    def __init__(self, model, starts_processes):
        """Otherwise only a server gets a process of its own, since each costs ten seconds of imports."""
        super().__init__()
        self.model, self.starts_processes = model, starts_processes
        self.module = sys.modules["page"] = ModuleType("page")
        self.callback(sys.modules.pop, "page")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def follow(self, block):
        if named := re.match(r"# (\w+\.(py|toml))\n", block.text):
            Path(named[1]).write_text(block.text)
        {"python": self._python, "toml": self._toml, "sh": self._shell}[block.language](block.text)

    def _python(self, text):
        exec(compile(text.replace(":8000", f":{self.port}"), "<page>", "exec"), vars(self.module))

    def _toml(self, text):
        content = tomllib.loads(text)
        if "project" in content:
            assert [*content["project"]["entry-points"]] == [ENTRY_POINTS]
        else:
            assert attnrewrite.compile(self.model, content)(random_ids(1, 8)).logits.isfinite().all()

    def _shell(self, text):
        for line in text.replace("\\\n", " ").splitlines():
            match shlex.split(line, comments=True):
                case ["pip", "install", project, *_]:
                    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
                    assert project[0] == "." and set(re.findall(r"\w+", project)) <= set(extras)
                case ["make", target]:
                    assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
                case ["attnrewrite", "serve", *words]:
                    self._serve(words)
                case ["attnrewrite", *words] if not self.starts_processes:
                    self._command(words)
                case ["python", script, *words] if not self.starts_processes:
                    with mock.patch.object(sys, "argv", [script, *words]):
                        runpy.run_path(script, run_name="__main__")
                case _:
                    shell = f'PATH="{Path(sys.executable).parent}:$PATH"; {line}'
                    subprocess.run(shell, shell=True, check=True, input=TYPED, text=True)

    def _command(self, words):
        words, output = (words[:-2], words[-1]) if ">" in words else (words, None)
        outcome = run_cli(*words, stdin=TYPED)
        assert outcome.code == 0, outcome.err
        if output:
            Path(output).write_text(outcome.out)

    def _serve(self, words):
        command = [sys.executable, "-m", "attnrewrite", "serve", *words, "--port", str(self.port)]
        server = self.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
        self.callback(server.terminate)
        said = []
        for line in server.stdout:
            said.append(line)
            if "Serving" in line:
                return
        raise AssertionError("".join(said))
