"""The page in headless Chromium, against one live server."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api import actor
from tests.api.mock_engine import mock_server, write_checkpoint
from tests.page import model
from tests.page.proxy import proxy
from tests.support.packages import seeing, write_plugin
from tests.support.processes import serve, wait_for

KEY = "open sesame"
BEGINNING = "".join(model.BEFORE_THE_GATE)
STORY = BEGINNING + "".join(model.AFTER_THE_GATE)
LAST = ".turn:last-child"


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("server"), tmp_path_factory.mktemp("site")
    checkpoint = model.write_model(tmp_path_factory.mktemp("model"))
    adapter = model.write_adapter(checkpoint, tmp_path_factory.mktemp("adapter"))
    write_plugin(site, "gates", Path(__file__).with_name("gates.py").read_text())
    (folder / "token").write_text(str(model.token_id(checkpoint, model.BEFORE_THE_GATE[-1])))
    flags = f"""--served-model-name actor --max-num-seqs 4 --max-model-len 1024 --enable-lora
        --lora-modules rain={adapter} --step-timeout 3600 --shutdown-timeout 3600"""
    with serve(folder, checkpoint, *flags.split(), "--api-key", KEY, env=seeing(site)) as running:
        yield running


@pytest.fixture
def page(server, tab):
    """The Chat view, after the key was given."""
    tab.open(server.url)
    enter_key(tab, KEY)
    tab.see("#prompt")
    return tab


def enter_key(tab, key):
    tab.see("#key-input")
    tab.type(key)
    tab.press("Enter")


@contextmanager
def closed(server, gate):
    (path := server.log.with_name(gate)).touch()
    try:
        yield
    finally:
        path.unlink()


def say(page, text):
    page.type(text)
    page.press("Enter")


def answer(page, turn=1):
    """Wait for the end of that turn's answer, and return its text."""
    page.see(f".turn:nth-child({turn}) .answer[aria-busy=false]")
    return "".join(page.texts(f".turn:nth-child({turn}) .markdown"))


def fill(page, name, text):
    page.click(f"#settings [name={name}]")
    page.type(text)


def bodies(page):
    return [json.loads(each["postData"]) for each in page.requests if each["method"] == "POST"]


def metric(server, name, **labels):
    text = httpx.get(f"{server.url}/metrics", headers={"x-api-key": KEY}, timeout=120).text
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_the_page_asks_for_the_key_and_all_that_it_reads_is_guarded(server, tab):
    tab.open(server.url)
    enter_key(tab, "wrong")
    tab.see("#key-error", "does not accept that key")
    enter_key(tab, "clé")
    tab.see("#key-error", "printable ASCII")
    assert "actor" not in tab.run("document.documentElement.outerHTML")
    enter_key(tab, f" {KEY} ")
    tab.see("#state", "Ready")
    tab.open(server.url)  # the tab remembers it
    tab.see("#prompt")
    say(tab, "story")
    assert answer(tab) == STORY

    assert all(each["url"].startswith(f"{server.url}/") for each in tab.requests)
    assert not any("sesame" in each["url"] for each in tab.requests)
    asked = {(each["method"], urlsplit(each["url"]).path) for each in tab.requests}
    routes = {(method, path) for method, path in asked if path != "/" and "." not in path}
    assert len(routes) == 3
    for method, path in [*routes, ("POST", "/"), ("GET", "/ui/%2e%2e/routes.py")]:
        assert httpx.request(method, server.url + path, timeout=120).status_code == 401
    assert "/ui/status 200" not in server.log.read_text()

    with tab.reloading():
        tab.click("#forget-key")
    tab.see("#key-input")


def test_the_page_works_under_a_prefix_and_keeps_its_key_from_other_prefixes(server, tab):
    with proxy(server.url, ["one", "two"]) as url:
        tab.open(f"{url}/one")
        tab.see("#not-loaded", "end the address with a slash")
        tab.open(f"{url}/one/")
        enter_key(tab, KEY)
        tab.see("#prompt")
        say(tab, "story")
        assert answer(tab) == STORY
        assert not tab.texts("#not-loaded")
        with tab.reloading():
            tab.open(f"{url}/two/")
        tab.see("#key-input")
    with_key = [each["url"] for each in tab.requests if "Authorization" in each["headers"]]
    assert {urlsplit(each).path.split("/")[1] for each in with_key} == {"one"}


def test_a_chat_has_markdown_history_settings_and_figures(server, page):
    page.press("Enter")  # an empty message is not sent
    page.click("#toggle-settings")
    page.type("Be brief.")
    fill(page, "temperature", "0.5")
    page.click("#prompt")
    page.type("markdown, it's")
    page.press("Enter", shift=True)
    say(page, "$HOME `id`")
    answer(page)
    assert page.texts(".markdown strong") == ["bold"]
    assert page.texts(".code pre") == ["print('hé')  # greet"]
    assert page.texts(".code :is(.string, .comment)") == ["'hé'", "# greet"]

    hits = metric(server, "vllm:prefix_cache_hits_total")
    say(page, "story")
    assert answer(page, 2) == STORY
    hits = metric(server, "vllm:prefix_cache_hits_total") - hits
    figures = page.see(f"{LAST} .figures")
    assert re.match(r"[\d.,]+ m?s to first token · ", figures)
    assert hits > 0
    assert f" 5 tokens · {hits:.0f} of " in figures
    _, body = bodies(page)
    assert (body["temperature"], "top_p" in body) == (0.5, False)
    assert [(each["role"], each["content"]) for each in body["messages"]] == [
        ("system", "Be brief."),
        ("user", "markdown, it's\n$HOME `id`"),
        ("assistant", "".join(model.MARKDOWN)),
        ("user", "story"),
    ]

    page.click(f"{LAST} .curl")
    command = wait_for(lambda: page.run("navigator.clipboard.readText()"))
    assert KEY not in command
    assert json.loads(command[command.index("{") : command.rindex("}") + 1]) == body
    environment = {"PATH": os.environ["PATH"], "CORE_API_KEY": KEY}
    stream = subprocess.check_output(["sh", "-c", command], env=environment, text=True)
    chunks = [json.loads(each)["choices"] for each in re.findall(r"^data: (\{.*)", stream, re.M)]
    assert "".join(each[0]["delta"]["content"] for each in chunks if each) == STORY

    page.run("$('#model').value = 'rain'")  # a select's list is not part of the page
    page.click(f"{LAST} .retry")
    page.see(f"{LAST} .markdown", "It rains.")
    assert bodies(page)[-1] == body | {"model": "rain"}


def test_reasoning_is_folded_and_a_tool_call_takes_its_result(page):
    page.click("#toggle-settings")
    fill(page, "tools", '\ufeff{"name": "weather"')
    page.click("#prompt")
    say(page, "Weather?")
    page.see("#composer-error", "Tools, as JSON: ")
    page.type("}")  # the focus has moved to the mistake
    page.click("#send")
    assert answer(page) == actor.PREFACE
    assert not page.texts(".reasoning div")
    page.click(".reasoning summary")
    assert page.see(".reasoning div") == actor.THOUGHT
    assert page.texts(".call code") == ["weather"]
    assert json.loads(page.see(".call pre")) == {"city": "Paris"}

    page.click(".call textarea")
    page.type("sunny")
    page.press("Tab")
    page.press("Enter")
    assert answer(page, 2) == actor.FORECAST
    _, asking, result = bodies(page)[-1]["messages"]
    assert asking["reasoning_content"] == actor.THOUGHT
    call_id = asking["tool_calls"][0]["id"]
    assert result == {"role": "tool", "tool_call_id": call_id, "content": "sunny"}


def test_a_token_shows_its_alternatives_to_the_mouse_and_the_keyboard(page):
    page.click("#toggle-settings")
    page.click("[name=alternatives]")
    page.click("#prompt")
    say(page, "story")
    answer(page)
    assert page.texts(".tokens span")[:4] == [*model.BEFORE_THE_GATE, *model.AFTER_THE_GATE]
    page.click(".tokens span:first-child")
    assert page.see("#alternatives .chosen", "Once upon").split("\n") == ['"Once upon"', "100%"]
    assert len(page.texts("#alternatives div")) == 5
    page.press("ArrowRight")
    page.see("#alternatives .chosen", " a time")
    page.point(".tokens span:nth-child(3)")
    page.see("#alternatives .chosen", " there was")
    page.click("[aria-pressed]")
    assert answer(page) == STORY


def test_a_refusal_is_shown_and_stays_out_of_the_history(page):
    say(page, "x" * 2000)
    page.see(".answer .error", "1024")
    answer(page)
    say(page, "story")
    assert answer(page, 2) == STORY
    assert bodies(page)[-1]["messages"] == [{"role": "user", "content": "story"}]


@pytest.mark.parametrize("by", ["button", pytest.param("keyboard", marks=pytest.mark.full)])
def test_stopping_keeps_the_text_so_far_and_aborts_the_request(server, page, by):
    def aborts():
        return metric(server, "vllm:request_success_total", finished_reason="abort")

    before = aborts()
    with closed(server, "answer"):
        say(page, "story")
        page.see(".markdown", BEGINNING)
        assert page.see("#send") == "Stop"
        page.click("#send") if by == "button" else page.press("Escape")
        assert answer(page) == BEGINNING
        wait_for(lambda: aborts() == before + 1)
    assert (page.see(".note"), page.see("#send")) == ("Stopped.", "Send")
    page.click("#prompt")
    say(page, "story")
    assert answer(page, 2) == STORY


@pytest.mark.parametrize("scrolls_up", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_end_of_an_answer_stays_in_view_unless_the_reader_scrolls_up(server, page, scrolls_up):
    page.emulate(height=260)
    with closed(server, "answer"):
        say(page, "story")
        page.see(".markdown", BEGINNING)
        page.press("Escape")
        answer(page)
        say(page, "markdown")  # which waits for the engine
        if scrolls_up:
            page.run("$('#transcript').scrollTop = 0; new Promise(requestAnimationFrame)")
        page.click("#engine-tab")
        page.see(".chart")
    wait_for(lambda: page.run(f"!!$('{LAST} [aria-busy=false]')"))
    page.click("#chat-tab")
    answer(page, 2)
    page.run("new Promise(requestAnimationFrame).then(() => new Promise(requestAnimationFrame))")
    top, most = page.run("(e => [e.scrollTop, e.scrollHeight - e.clientHeight])($('#transcript'))")
    assert most > 100
    assert top == pytest.approx(0 if scrolls_up else most, abs=1)


def test_html_in_an_answer_stays_text(page):
    say(page, "html <i>x</i>")
    assert answer(page) == "".join(model.HTML[:-1]).strip() + " pixel"
    assert page.see(".bubble") == "html <i>x</i>"
    tags = page.run("$$('.bubble *, .markdown *').map(e => [e.localName, e.href ?? ''])")
    assert tags == [["p", ""], ["a", "http://127.0.0.1/stolen"]]
    assert page.run("document.title") == "actor · Core"
    assert not any("stolen" in each["url"] for each in page.requests)

    # Were a script of ours to slip, the policy would still refuse markup, and all but our own URLs.
    with pytest.raises(RuntimeError, match="TrustedHTML"):
        page.run("document.body.innerHTML = '<b>'")
    with pytest.raises(RuntimeError, match="Failed to fetch"):
        page.run("fetch('data:,text')")
    wait_for(lambda: page.run("true") and "connect-src" in str(page.problems))
    page.problems.clear()


def test_the_engine_view_shows_what_the_engine_decided_and_does(server, page):
    with closed(server, "answer"):
        say(page, "story")
        page.see(".markdown", BEGINNING)
        page.click("#engine-tab")
        page.see(".chart", "1 running")
        assert page.see("#replicas tr").split()[:5] == ["0", "Ready", "0", "1", "0"]
        line = page.run("$('.chart:nth-child(5) .line').getAttribute('d')")
        assert line.endswith(",50h0")  # one request, on an axis that goes to two
    page.see(".chart", "0 running")
    page.press("Tab")
    page.press("ArrowLeft")
    page.see(".chart:first-child", "1 s ago")

    log = server.log.read_text()
    cache = re.search(r"KV cache: (\S+ \w+) of", log)[1]
    assert page.see(".legend .cache").replace(".0", "") == f"KV cache {cache}".replace(".0", "")
    counts = re.search(r"Kernels: (.*), in", log)[1]
    assert len(page.texts(".kernel")) == sum(map(int, re.findall(r"\b(\d+) ", counts)))
    page.click(".kernel:first-child summary")
    assert "Not triton: does not fit" in page.see(".kernel ul")


def test_both_views_fit_a_phone_and_follow_its_colour_scheme(page):
    red = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)"
    assert page.run(red) > 200
    page.emulate(320, 640, "dark")
    assert page.run(red) < 50
    say(page, "markdown " + "x" * 200)
    answer(page)
    too_wide = """$$('body *').filter(e => !e.closest('pre, table, svg'))
        .filter(e => e.getBoundingClientRect().right > 320.5).map(e => e.outerHTML.slice(0, 80))"""
    views = {"#prompt": ".code", "#toggle-settings": "#settings", "#engine-tab": ".kernel"}
    for control, shown in views.items():
        page.click(control)
        page.see(shown)
        assert page.run(too_wide) == []


def test_no_ui_turns_the_page_and_its_routes_off(tmp_path):
    folder = write_checkpoint(tmp_path, "{{ messages[0].content }}")
    with mock_server(folder, ui=False) as off:
        paths = ("/", "/ui/main.js", "/ui/status", "/ui/server")
        assert {off.http.get(path).status_code for path in paths} == {404}
    with mock_server(folder) as on:
        assert on.http.head("/").headers["content-type"] == "text/html; charset=utf-8"
        assert "/ui" not in on.http.get("/openapi.json").text


def test_an_answer_resumes_after_the_engine_restarts(server, page):
    with closed(server, "start"), closed(server, "answer"):
        say(page, "story")
        page.see(".markdown", BEGINNING)
        os.kill(server.engine, signal.SIGKILL)
        page.see("#notice", "is restarting")
        assert (page.see("#state"), page.see(".markdown")) == ("Restarting", BEGINNING)
    assert answer(page) == STORY
    assert page.see(".note") == "An engine restarted during this answer."
    page.see("#state", "Ready")
    assert not page.texts("#notice")
    page.click("#engine-tab")
    page.see("#restarts", "SIGKILL")


def test_the_page_says_when_the_server_shuts_down_and_is_gone(server, page):
    """This ends the server, so it is the last."""
    with closed(server, "answer"):
        say(page, "story")
        page.see(".markdown", BEGINNING)
        server.process.terminate()
        page.see("#notice", "shutting down")
        server.process.kill()
        page.see("#notice", "not answering")
    page.see(".answer .error", "connection to the server was lost")
    assert answer(page) == BEGINNING
