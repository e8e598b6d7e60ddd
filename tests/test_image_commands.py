"""Images and adapters from the command line and through the server, on a tiny model with a real processor."""

import base64
import io
import json

import numpy as np
import openai
import pytest
import torch
from PIL import Image

import attnrewrite
from attnrewrite.chat.conversation import Chat, Template
from attnrewrite.hf.images import tokenizer_of
from attnrewrite.serve.served import Served
from attnrewrite.serve.server import Server
from attnrewrite.support import limits
from tests.helpers import byte_tokenizer, run_cli
from tests.serve.harness import NAME, Endpoint
from tests.tiny_models import tiny_model
from tests.tiny_vlms import TEMPLATE, llava_processor, tiny_llava

LENGTH = 6


def picture(seed, size=(24, 20)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def data_url(image, kind="PNG", cut=None):
    image.save(content := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content.getvalue()[:cut]).decode()}"


def asked(text, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def turn(role, text, *images):
    return {"role": role, "content": [*({"type": "image", "image": x} for x in images), {"type": "text", "text": text}]}


@pytest.fixture(scope="module")
def processor():
    return llava_processor()


@pytest.fixture(scope="module")
def model(processor):
    model = tiny_llava()
    letters = set(processor.tokenizer("abcdefghijklmnopqrstuvwxyz").input_ids)
    model.generation_config.suppress_tokens = sorted(set(range(260)) - letters)  # So that a reply is its own text.
    return model


@pytest.fixture(scope="module")
def fast(model):
    return attnrewrite.compile(model)


@pytest.fixture(scope="module")
def folder(model, processor, tmp_path_factory):
    model.save_pretrained(path := tmp_path_factory.mktemp("llava"))
    processor.save_pretrained(path)
    for seed in range(2):
        picture(seed).save(path / f"{seed}.png")
    return path


@pytest.fixture(scope="module")
def says(model, processor):
    def said(*talk):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(list(talk), **options)
        return processor.decode(model.generate(**inputs, max_new_tokens=LENGTH)[0, -LENGTH:])

    return said


@pytest.fixture(scope="module")
def server(fast, processor):
    with attnrewrite.Engine(fast, processor, "4MiB") as engine, Server("127.0.0.1", 0, None) as running:
        running.open(Served(NAME, engine, TEMPLATE))
        endpoint = Endpoint(running.port)
        with endpoint.client:
            yield endpoint


def test_generate_shows_the_model_its_images(folder, says):
    flags = ["--image", folder / "0.png", "--image", folder / "1.png", "--max-new-tokens", LENGTH]
    outcome = run_cli("generate", folder, "--prompt", "Hi", *flags)
    assert (outcome.code, outcome.out) == (0, says(turn("user", "Hi", picture(0), picture(1))) + "\n")
    assert says(turn("user", "Hi", picture(1), picture(0))) + "\n" != outcome.out


def test_chat_takes_images_at_any_turn(folder, says):
    lines = f"Hi\n/image {folder / '0.png'}\nLook\nMore\n/image {folder / '1.png'}\nAnd this\n"
    outcome = run_cli("chat", folder, "--max-new-tokens", LENGTH, stdin=lines)
    talk = []
    for words in (["Hi"], ["Look", picture(0)], ["More"], ["And this", picture(1)]):
        talk.append(turn("user", *words))
        talk.append(turn("assistant", says(*talk)))
    assert (outcome.code, outcome.out.split()) == (0, [one["content"][0]["text"] for one in talk[1::2]])


def test_a_chat_runs_the_tower_only_for_new_images(fast, model, processor, monkeypatch):
    tower, calls = type(model.model.vision_tower), []
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    chat = Chat(fast, Template(tokenizer_of(processor), None, None), 2)
    assert "".join(chat.reply("Look", [picture(0)], processor))
    assert "".join(chat.reply("More"))
    assert len(calls) == 1


def test_the_command_line_refuses_what_is_no_image(folder, model_folder):
    for source, flags, message in [
        (folder, ["--image", folder / "none.png"], "cannot read the image"),
        (folder, ["--image", folder / "config.json"], "is not a PNG"),
        (folder, ["--image", folder / "0.png", "--text-only"], "--text-only is given"),
        (
            folder,
            ["--image", folder / "0.png", "--raw", "--prompt", "<image><image>"],
            "processor does not take this prompt",
        ),
        (model_folder, ["--image", folder / "0.png"], "has no vision tower"),
    ]:
        outcome = run_cli("generate", source, *([] if "--prompt" in flags else ["--prompt", "Hi"]), *flags)
        assert outcome.code and message in " ".join(outcome.err.split())


def test_the_server_answers_as_the_original_and_tells_images_apart(server, says):
    text = "What is in it? " * 4
    answers = [server.chat(asked(text, data_url(picture(seed))), max_tokens=LENGTH, n=2) for seed in (0, 1, 0)]
    for seed, answer in zip((0, 1, 0), answers, strict=True):
        assert [choice.message.content for choice in answer.choices] == [says(turn("user", text, picture(seed)))] * 2
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 0, 64]
    assert server.chat("Hi", max_tokens=LENGTH).choices[0].message.content == says(turn("user", "Hi"))


def test_control_tokens_beside_an_image_stay_text(fast, processor):
    with attnrewrite.Engine(fast, processor, "4MiB") as engine:
        forged, plain = (engine.encode_chat(asked(x, data_url(picture(0)))) for x in ("a<end><image>b", "ab"))
    assert processor.decode(forged.tokens) == processor.decode(plain.tokens).replace("ab", "a<end><image>b")
    assert len(forged) == len(plain) + len("<end><image>")
    assert torch.equal(forged.inputs["pixel_values"], plain.inputs["pixel_values"])


def test_an_image_through_responses(server, says):
    parts = [{"type": "input_image", "image_url": data_url(picture(0))}, {"type": "input_text", "text": "Hi"}]
    asked = {"input": [{"role": "user", "content": parts}], "max_output_tokens": LENGTH, "temperature": 0}
    assert server.client.responses.create(model=NAME, **asked).output_text == says(turn("user", "Hi", picture(0)))


def test_the_server_fetches_nothing_and_keeps_its_limits(server, folder):
    small = data_url(picture(0))
    for urls, message in [
        ([f"http://127.0.0.1:{server.port}/health"], "Nothing is fetched"),
        ([str(folder / "0.png")], "Nothing is fetched"),
        (["data:image/png;base64,é"], "not valid base64"),
        ([data_url(picture(0), "BMP")], "not a PNG"),
        ([data_url(picture(0), cut=200)], "damaged"),
        (["data:image/png;base64," + "AAAA" * (limits.MOST_IMAGE_BYTES // 3 + 1)], "limit of 8 MiB"),
        ([data_url(Image.new("1", (6000, 6000)))], "limit of 33,554,432 pixels"),
        ([data_url(picture(0, (1, 201)))], "at most 200 times"),
        ([small] * 17, "at most 16"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            server.chat(asked("Hi", *urls))
    with pytest.raises(openai.BadRequestError, match="each part of a system message"):
        server.chat([asked("Hi", small)[0] | {"role": "system"}])
    with pytest.raises(openai.BadRequestError, match="each part of a message"):
        server.chat([{"role": "user", "content": [{"type": "image", "path": str(folder / "0.png")}]}])


def test_the_command_line_loads_a_lora_adapter(model_folder, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    base, tokenizer = tiny_model("llama", vocab_size=259), byte_tokenizer()
    ids = tokenizer("Once", return_tensors="pt").input_ids
    plain = base.generate(ids, max_new_tokens=8)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.peft_config["default"].base_model_name_or_path = str(model_folder)
    adapted.save_pretrained(tmp_path)
    expected = adapted.generate(ids, max_new_tokens=8)
    assert not torch.equal(expected, plain)
    outcome = run_cli("generate", tmp_path, "--raw", "--prompt", "Once", "--max-new-tokens", 8)
    assert (outcome.code, outcome.out) == (0, tokenizer.decode(expected[0, 4:], skip_special_tokens=True) + "\n")

    saved = json.loads((path := tmp_path / "adapter_config.json").read_text())
    for change, message in [
        ({"target_modules": ["q_proj"]}, "does not fit"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "does not fit"),
        ({"peft_type": "PREFIX_TUNING"}, "loads only LoRA"),
        ({"base_model_name_or_path": str(tmp_path)}, "an adapter too"),
    ]:
        path.write_text(json.dumps(saved | change))
        outcome = run_cli("generate", tmp_path, "--raw", "--prompt", "Once")
        assert outcome.code and message in " ".join(outcome.err.split())
