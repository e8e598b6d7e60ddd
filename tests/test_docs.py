"""Every block of the manual runs, and every link in it leads somewhere."""

import json
import re
from pydoc_data.topics import topics

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM

from tests.helpers import ROOT, save_with_tokenizer
from tests.manual import PAGES, Block, Reader, blocks_of, without_blocks
from tests.sources import PACKAGE
from tests.tiny_models import tiny_model
from tests.tiny_vlms import llava_processor, tiny_llava

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
WITH_BLOCKS = pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda x: str(x.relative_to(ROOT)))


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """transformers looks for a folder of a model's name before it asks the hub."""
    root = tmp_path_factory.mktemp("hub")
    model = tiny_model("llama", vocab_size=259, num_hidden_layers=1, max_position_embeddings=8192)
    save_with_tokenizer(model, root / TEXT_MODEL)
    for part in (tiny_llava(), llava_processor()):
        part.save_pretrained(root / VISION_MODEL)
    return root / "HuggingFaceTB"


def write_a_users_files(folder, config):
    """Those that the manual takes its reader to have."""
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "book.txt").write_text("\n\n".join(topics.values())[:30_000])
    picture = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(picture).ellipse((200, 8, 312, 120), fill="red")
    picture.save(folder / "cat.jpg")
    by_head = [[256] * config.num_attention_heads] * config.num_hidden_layers
    (folder / "moa_plan.json").write_text(
        json.dumps({"alphas": by_head, "betas": (0 * torch.tensor(by_head)).tolist()})
    )
    (duo := folder / "duo_pattern").mkdir()
    (duo / "config.json").write_text(json.dumps({"sink_size": 4, "recent_size": 60}))
    gates = "\t".join(str(head % 2) for head in range(config.num_key_value_heads))
    (duo / "full_attention_heads.tsv").write_text(f"{gates}\n" * config.num_hidden_layers)


def follow(blocks, folder, starts_processes=False):
    model = AutoModelForCausalLM.from_pretrained(TEXT_MODEL)
    write_a_users_files(folder, model.config)
    with Reader(model, starts_processes) as reader, torch.enable_grad():
        for block in blocks:
            reader.follow(block)


@pytest.fixture
def beside_tiny_models(tiny_models, tmp_path, monkeypatch):
    (tmp_path / tiny_models.name).symlink_to(tiny_models)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@WITH_BLOCKS
def test_a_page_runs_on_tiny_models(page, beside_tiny_models):
    follow(blocks_of(page), beside_tiny_models)


@WITH_BLOCKS
@pytest.mark.models
def test_a_page_runs_on_real_models(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(blocks_of(page), tmp_path, starts_processes=True)


@pytest.mark.parametrize(
    ("block", "error"),
    [
        (Block("python", "attnrewrite.compile\n"), "not defined"),
        (Block("toml", '[kv]\nformat = "int8"\n[fp8]\n'), "kv"),
        (Block("sh", f"attnrewrite inspect {TEXT_MODEL} --plan streamin\n"), "streamin"),
    ],
    ids=["python", "toml", "sh"],
)
def test_a_bad_block_fails(block, error, beside_tiny_models):
    with pytest.raises(Exception, match=error):
        follow([block], beside_tiny_models)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", without_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [(page, x) for page in PAGES for x in re.findall(r"\]\((?!https?:)([^)]+)\)", without_blocks(page))]
    sources = (path.read_text() for folder in PACKAGE for path in (ROOT / folder).rglob("*.py"))
    links += [(ROOT / "README.md", x) for source in sources for x in re.findall(r"docs/[\w/-]+\.md", source)]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {index.parent / link for link in re.findall(r"\]\(([^)]+)\)", index.read_text())}
    assert listed == set(PAGES[1:]) - {index}
