"""Reading files as people save them, and never writing over a file of another kind."""

import json
import os
import shutil

import pytest

import attnrewrite
from attnrewrite import InputError, Plan, PlanError
from attnrewrite.plan.plan import PLAN_FILE
from attnrewrite.plan.quant_config import read_quant_config
from attnrewrite.support.files import check_writable, read_json, read_text
from attnrewrite.support.image_files import PICTURES, read_image
from tests.helpers import ROOT, random_ids, run_cli, shared_model

RELEASED = ROOT / "tests" / "released"
CONFIG = b'{"model_type": "llama", "hidden_size": 64}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_each_encoding_that_powershell_writes(tmp_path, encoding):
    def saved(name, text):
        (path := tmp_path / name).write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode(encoding))
        return path

    window = Plan(window={"size": 12, "sinks": 4})
    assert Plan.load(saved("plan.toml", "# Fenêtre\n[window]\nsize = 12\nsinks = 4\n")) == window
    assert Plan.load(saved("plan.json", '{\n"window": {"size": 12, "sinks": 4}\n}\n')) == window
    assert read_quant_config(saved("quant.json", '{"mode": "MEASURE"}\n')).mode == "measure"
    assert read_text(saved("prompt.txt", "中文 😀\né\n"), "the prompt") == "中文 😀\né\n"


def test_a_code_page_is_refused_and_not_guessed(tmp_path):
    (path := tmp_path / "prompt.txt").write_bytes("déjà vu".encode("cp1252"))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_text(path, "the prompt")


@pytest.mark.parametrize(
    ("arguments", "name", "content"),
    [
        (["calibrate", "--text", "TEXT", "--out"], "config.json", CONFIG),
        (["calibrate", "--text", "TEXT", "--out"], "plan.json", (RELEASED / "plan.json").read_bytes()),
        (["calibrate", "--text", "TEXT", "--out"], "model.safetensors", bytes(range(256))),
        (["search", "--text", "TEXT", "--out"], "config.json", CONFIG),
        (["search", "--text", "TEXT", "--out"], "scales.json", (RELEASED / "scales.json").read_bytes()),
        (["search", "--text", "TEXT", "--out"], "rows.json", b"[1, 2]"),
        (["inspect", "--svg"], "config.json", CONFIG),
        (["inspect", "--svg"], "page.svg", b"<html><svg xmlns='http://www.w3.org/2000/svg'/></html>"),
        (["bench", "--plot"], "notes.png", b"My notes"),
        (["bench", "--plot"], "picture.pdf", b"\x89PNG\r\n"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else value if isinstance(value, str) else "",
)
def test_a_command_says_so_before_it_looks_for_the_model(tmp_path, arguments, name, content):
    (text := tmp_path / "text.txt").write_text("All work and no play.")
    (out := tmp_path / name).write_bytes(content)
    command, *options = (text if word == "TEXT" else word for word in arguments)
    outcome = run_cli(command, tmp_path / "no model", *options, out)
    assert outcome.code == 2 and "it exists and is not" in outcome.err and out.read_bytes() == content


def test_the_library_keeps_other_files_too(tmp_path):
    model = shared_model("llama")
    (out := tmp_path / "stats_attnrewrite.json").write_bytes(CONFIG)
    (measure := tmp_path / "measure.json").write_text(
        json.dumps({"mode": "MEASURE", "dump_stats_path": str(tmp_path / "stats")})
    )
    with pytest.raises(InputError, match="is not a calibration file"):
        attnrewrite.calibrate(model, random_ids(1, 9), out)
    with pytest.raises(InputError, match="is not a calibration file"):
        attnrewrite.compile(model, {"fp8": {"quant_config": measure}})
    assert out.read_bytes() == CONFIG


@pytest.mark.parametrize("earlier", [b"", (RELEASED / "plan.json").read_bytes(), '{"fuse": false}'.encode("utf-16")])
def test_an_empty_file_or_an_earlier_plan_is_replaced(tmp_path, earlier):
    (path := tmp_path / "plan.json").write_bytes(earlier)
    check_writable(path, kind=PLAN_FILE)
    Plan(fuse=True).save(path)
    assert Plan.load(path) == Plan(fuse=True) and os.listdir(tmp_path) == ["plan.json"]


@pytest.mark.parametrize("ending", PICTURES)
def test_a_plot_is_of_its_own_kind_alone(tmp_path, ending):
    pytest.importorskip("matplotlib.figure").Figure().savefig(path := tmp_path / f"plot{ending}")
    assert [other for other, kind in PICTURES.items() if kind.recognises(path)] == [ending]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="the system has no named pipes")
def test_only_a_plain_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (pipe, tmp_path, tmp_path / "missing" / "plan.json", tmp_path / ("x" * 300)):
        with pytest.raises(InputError, match="cannot write"):
            check_writable(path)


def test_a_file_past_its_limit_is_not_read(tmp_path):
    shutil.copy(RELEASED / "plan.json", path := tmp_path / "plan.json")
    os.truncate(path, 2**24 + 1)
    with pytest.raises(PlanError, match="limit of 16 MiB"):
        read_json(path, "the plan", PlanError)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_plan_or_a_cache_replaces_no_file_of_a_checkpoint(name, tmp_path):
    shared_model("llama").save_pretrained(tmp_path)
    before = (tmp_path / name).read_bytes()
    for saved in (Plan(), attnrewrite.compile(shared_model("llama")).new_cache()):
        with pytest.raises(InputError, match="exists and is not a"):
            saved.save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


def test_saving_follows_a_link_and_respects_the_umask_and_an_earlier_mode(tmp_path):
    cache, link, target = attnrewrite.compile(shared_model("llama")).new_cache(), tmp_path / "link", tmp_path / "target"
    link.symlink_to(target)
    umask = os.umask(0o027)
    try:
        cache.save(link)
    finally:
        os.umask(umask)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    target.chmod(0o600)
    cache.save(link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["runs/plan.toml", "runs/plan.json", "link.toml"])
def test_a_path_in_a_plan_means_one_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "link.toml").symlink_to("runs/plan.toml")
    (tmp_path / "scales.json").touch()
    Plan.load({"fp8": {"kv": True, "scales": "scales.json"}}).save(name)
    for opened in {name, os.path.realpath(name)}:
        assert os.path.samefile(Plan.load(opened).fp8.scales, "scales.json")
    (tmp_path / "runs" / "old.toml").write_text('[fp8]\nkv = true\nscales = "scales.json"')
    with pytest.raises(PlanError, match=r"not beside it.* write \.\./scales\.json"):
        Plan.load("runs/old.toml")


def test_a_transparent_picture_is_laid_on_white(tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGBA", (2, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))
    image.save(tmp_path / "drawing.png")
    assert read_image(tmp_path / "drawing.png").tobytes() == bytes([0] * 3 + [255] * 3)
