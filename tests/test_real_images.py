"""A real vision-language model from the hub. `make test-models` runs these."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import attnrewrite
from attnrewrite.serve.served import Served
from attnrewrite.serve.server import Server
from tests.helpers import assert_close, run_cli
from tests.serve.harness import NAME, Endpoint
from tests.test_image_commands import asked, data_url, turn

pytestmark = pytest.mark.models
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, LENGTH = "Describe this image.", 24


@pytest.fixture(scope="module")
def picture():
    """A flat picture, which the processor cuts into few tiles."""
    image = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(image).ellipse((200, 8, 312, 120), fill="red")
    return image


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(SMOL_VLM)


@pytest.fixture(scope="module")
def model():
    return AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype="float32")


@pytest.fixture(scope="module")
def inputs(processor, picture):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([turn("user", QUESTION, picture)], **options)


@pytest.fixture(scope="module")
def original(model, inputs):
    return model.generate(**inputs, max_new_tokens=LENGTH, output_logits=True, return_dict_in_generate=True)


@pytest.fixture(scope="module")
def description(processor, original):
    text = processor.decode(original.sequences[0, -len(original.logits) :], skip_special_tokens=True)
    assert "red" in text
    return text


def test_the_command_line_describes_a_picture_as_the_original_does(picture, description, tmp_path):
    picture.save(path := tmp_path / "disc.png")
    outcome = run_cli("generate", SMOL_VLM, "--image", path, "--prompt", QUESTION, "--max-new-tokens", LENGTH)
    assert (outcome.code, outcome.out) == (0, description + "\n")


def test_so_does_the_server(model, processor, picture, description):
    with attnrewrite.Engine(attnrewrite.compile(model), processor) as engine, Server("127.0.0.1", 0, None) as server:
        server.open(Served(NAME, engine, processor.chat_template))
        endpoint = Endpoint(server.port)
        with endpoint.client:
            answer = endpoint.chat(asked(QUESTION, data_url(picture)), max_tokens=LENGTH, timeout=900)
    assert answer.choices[0].message.content == description


def test_it_goes_on_under_a_sink_window(model, processor, inputs, original):
    """It equals the original until the window is full, and then keeps to its subject in the same memory."""
    size = inputs.input_ids.shape[1] + 4
    fast = attnrewrite.compile(model, {"window": {"size": size, "sinks": 4}})
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 100, "max_new_tokens": 100}
    result = fast.generate(**inputs, **options, cache=(cache := fast.new_cache()))
    assert_close(torch.cat(result.logits[:9]), torch.cat(original.logits[:9]), 2e-3)
    assert cache.lengths[0] > size + 64
    assert cache.nbytes == fast.report.to_dict(10**6, 1)["cache_bytes"]
    late = processor.decode(result.sequences[0, -60:])
    print(processor.decode(result.sequences[0, -100:]))
    assert len(set(late.split())) > 15
    assert any(word in late for word in ("red", "circle", "white"))
