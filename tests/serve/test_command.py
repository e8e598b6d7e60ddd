"""What `attnrewrite serve` does before it loads any weights."""

import socket
import sys

import pytest

from attnrewrite import Error
from attnrewrite.cli.source import Source
from tests.helpers import run_cli


@pytest.fixture
def stopping_at_compile(monkeypatch):
    def stop(source, plan):
        raise Error(f"would compile with fuse={plan.fuse}")

    monkeypatch.setattr(Source, "compile", stop)
    monkeypatch.delenv("ATTNREWRITE_API_KEY", raising=False)


@pytest.mark.parametrize(
    ("plan", "options", "fuses"),
    [
        (None, [], "auto"),
        (None, ["--no-fuse"], False),
        ("fuse = false", [], False),
        ("fuse = false", ["--fuse"], True),
        ("fuse = true", ["--no-fuse"], False),
    ],
)
def test_the_option_for_fusing_comes_before_the_plan(model_folder, tmp_path, stopping_at_compile, plan, options, fuses):
    if plan:
        (tmp_path / "plan.toml").write_text(plan)
        options = [*options, "--plan", tmp_path / "plan.toml"]
    assert f"fuse={fuses}" in run_cli("serve", model_folder, "--port", 0, *options).err


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = run_cli("serve", tmp_path / "no model", "--port", port := taken.getsockname()[1])
    assert outcome.code == 2 and f"127.0.0.1, port {port}: Address already in use" in outcome.err


def test_bad_options_are_named(model_folder, tmp_path, stopping_at_compile, monkeypatch):
    def complaint(*options):
        outcome = run_cli("serve", model_folder, "--port", 0, *options)
        assert outcome.code == 2
        return outcome.err

    (tmp_path / "template.json").write_text('{"fields": {"content": {}}}')
    assert "start_anchor" in complaint("--response-template", tmp_path / "template.json")
    assert "--cache-bytes is 'lots'" in complaint("--cache-bytes", "lots")
    assert "API key" in complaint("--api-key", "")
    monkeypatch.setenv("ATTNREWRITE_API_KEY", "")
    assert "API key" in complaint()
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn. Install the extra: pip install 'attnrewrite[serve]'" in complaint()
