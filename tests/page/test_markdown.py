"""The page's Markdown renderer, in headless Chromium. It needs only the static files."""

import json
import re
import threading
from functools import partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

import pytest
from markdown_it import MarkdownIt

from tests.page import markdown_cases


@pytest.fixture
def page(tab):
    """A script shown as text, which is a document that can import the others."""
    handler = partial(SimpleHTTPRequestHandler, directory=files("core_api.page") / "static")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            with tab.reloading():
                tab.open(f"http://127.0.0.1:{server.server_port}/dom.js")
            yield tab
        finally:
            server.shutdown()


class Outline(HTMLParser):
    """The tags and words of some HTML, without what is only a matter of presentation."""

    def __init__(self, html):
        super().__init__()
        self.parts, self._tags = [], []
        self.feed(re.sub(r"<header>.*?</header>|</?(div|span)\b[^>]*>", "", html))

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        side = re.search("center|right", given.get("style") or given.get("class") or "")
        if not (tag == "p" and self._tags[-1:] == ["li"]):  # the page has no tight lists
            first = given.get("start", "1")
            self.parts.append((tag.replace("del", "s"), given.get("href"), first, side and side[0]))
        self._tags += [tag] * (tag not in ("hr", "br"))

    def handle_startendtag(self, tag, attributes):
        self.handle_starttag(tag, attributes)

    def handle_endtag(self, tag):
        self._tags.pop()
        if not (tag == "p" and self._tags[-1:] == ["li"]):
            self.parts.append("end")

    def handle_data(self, text):
        self.parts += [text.rstrip("\n")] if "pre" in self._tags else text.split()


def render(page, text, step):
    """The page's HTML for a text that arrives `step` characters at a time."""
    return page.run(f"""import('./markdown.js').then(({{MarkdownView}}) => {{
        const [view, text] = [new MarkdownView(), {json.dumps(text)}];
        for (let end = {step}; end < text.length; end += {step}) view.show(text.slice(0, end));
        view.show(text);
        return view.element.innerHTML;
    }})""")


def test_streamed_markdown_comes_out_as_markdown_it_has_it(page):
    oracle = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    expected = {text: oracle.render(text) for text in markdown_cases.CASES}
    for text, html in (expected | markdown_cases.EXTENSIONS).items():
        assert Outline(render(page, text, 1)).parts == Outline(html).parts, text
    for text in markdown_cases.HOSTILE:
        assert render(page, text, len(text)).count("<blockquote>") < 20


def test_a_block_that_grows_keeps_its_selection_and_focus_and_is_copied_whole(page):
    selected, focused = page.run(r"""import('./markdown.js').then(({MarkdownView}) => {
        const view = new MarkdownView();
        document.body.replaceChildren(view.element);
        view.show('- Run:\n  ```\n  first');
        view.element.querySelector('button').focus();
        const text = view.element.querySelector('code').firstChild;
        getSelection().setBaseAndExtent(text, 0, text, 5);
        view.show('- Run:\n  ```\n  first\n  second');
        return [getSelection().toString(), document.activeElement.textContent];
    })""")
    assert (selected, focused) == ("first", "Copy")
    page.press("Enter")
    page.see("button", "Copied")
    assert page.run("navigator.clipboard.readText()") == "first\nsecond"
