"""The page with a model that takes images, and with one that has no chat."""

import json
from urllib.parse import urlsplit

import httpx
import pytest
from PIL import Image

from tests.images.checkpoints import checkpoint
from tests.pooling.checkpoints import write_embedder
from tests.support.processes import serve

pytestmark = pytest.mark.full


def test_an_image_is_sent_and_the_page_follows_a_new_server_with_no_chat(tab, tmp_path):
    Image.linear_gradient("L").resize((32, 32)).save(picture := tmp_path / "picture.png")
    (notes := tmp_path / "notes.txt").write_text("Not a picture.")
    with serve(tmp_path, checkpoint("qwen3.5").folder, "--max-num-seqs=2") as server:
        tab.open(server.url)
        tab.see("#attach")
        tab.choose_file("#image-input", notes)
        tab.see("#composer-error", "notes.txt is not a PNG")
        tab.choose_file("#image-input", picture)
        tab.see("#attachments img")
        tab.click("#toggle-settings")
        tab.click("[name=max_tokens]")
        tab.type("2")
        tab.click("#send")
        tab.see(".answer[aria-busy=false]")
        assert not tab.texts(".error, #attachments img")
        tab.run("$('.bubble img').decode()")
        assert tab.run("$('.bubble img').naturalWidth") == 32

        (body,) = (json.loads(each["postData"]) for each in tab.requests if "postData" in each)
        assert [part["type"] for part in body["messages"][0]["content"]] == ["image_url"]
        counted = httpx.post(f"{server.url}/tokenize", json=body, timeout=120).json()["count"]
        tab.see(".figures", f"of {counted} prompt tokens")
    tab.see("#state", "Offline")

    (folder := tmp_path / "embedder").mkdir()
    write_embedder(folder, "BertModel", "mean")
    with serve(tmp_path, folder, "--port", urlsplit(server.url).port):
        tab.see("#no-chat", "/v1/embeddings")
        assert not tab.texts("#chat, #chat-tab, #notice")
        assert tab.texts(".legend .weights")
        assert not tab.texts(".legend .cache")
