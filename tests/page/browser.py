"""Drives headless Chromium by its DevTools protocol, over a pipe, as a user's hands would."""

import base64
import itertools
import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.processes import wait_for

_FLAGS = """--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run
    --disable-background-networking --disable-component-update --disable-sync --disable-breakpad
    --disable-domain-reliability --disable-extensions --disable-default-apps --no-pings
    --no-proxy-server --disable-dev-shm-usage --password-store=basic --disable-smooth-scrolling
    --disable-site-isolation-trials"""
_UNUSED_FEATURES = """OptimizationHints OptimizationGuideOnDeviceModel MediaRouter Translate
    AutofillServerCommunication BackForwardCache SpareRendererForSitePerProcess WebUIOmniboxPopup
    WebUIOmniboxAimPopup InitialWebUI"""
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_KEY_CODES = {"Enter": 13, "Tab": 9, "Escape": 27, "ArrowLeft": 37, "ArrowRight": 39}


class Browser:
    """One tab. It records the requests that the page makes, and the errors in its console."""

    def __init__(self, process):
        self._process, self._ids, self._unread, self._session = process, itertools.count(1), b"", {}
        self.requests, self.problems, self._loaded = [], [], False
        clipboard = ["clipboardReadWrite", "clipboardSanitizedWrite"]
        self.call("Browser.grantPermissions", permissions=clipboard)
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Runtime", "Log", "Network", "Page"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def call(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != message["id"]:
            self._record(reply)
        assert "error" not in reply, f"{method}: {reply['error']}"
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read1()
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def _record(self, event):
        match event:
            case {"method": "Network.requestWillBeSent", "params": {"request": request}}:
                self.requests.append(request)
            case {"method": "Page.loadEventFired"}:
                self._loaded = True
            case {"method": "Runtime.exceptionThrown", "params": problem}:
                self.problems.append(problem)
            case {"method": "Log.entryAdded", "params": {"entry": {"level": "error"} as problem}}:
                if problem["source"] != "network":  # tests cause refusals and lost connections
                    self.problems.append(problem)

    def run(self, script):
        """Return the value of a JavaScript expression, or of the promise that it makes.

        `$` is `querySelector` and `$$` is `querySelectorAll`, but not in a later callback.
        """
        options = {"awaitPromise": True, "returnByValue": True, "includeCommandLineAPI": True}
        reply = self.call("Runtime.evaluate", expression=script, **options)
        if details := reply.get("exceptionDetails"):
            raise RuntimeError(details["exception"]["description"])
        return reply["result"].get("value")

    def open(self, url):
        """Returns when the new document is in place, which may be before its scripts have run."""
        self.call("Page.navigate", url=url)

    @contextmanager
    def reloading(self):
        """For an action that reloads the page, during which no script can be run in it."""
        self._loaded = False
        yield
        while not self._loaded:
            self._record(self._receive())

    def emulate(self, width=1200, height=800, scheme="light", scale=1):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale}
        self.call("Emulation.setDeviceMetricsOverride", **metrics, mobile=width < 600)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def texts(self, selector):
        """The text of each visible element that matches."""
        visible = f"[...document.querySelectorAll({selector!r})].filter(e => e.checkVisibility())"
        return self.run(f"{visible}.map(e => e.innerText ?? '')")

    def see(self, selector, text=""):
        """Wait for a visible element that has this text, and return all of its text."""

        def matches():
            assert not self.problems
            return [each for each in self.texts(selector) if text in each]

        try:
            return wait_for(matches)[-1]
        except AssertionError as error:
            error.add_note(f"No {text!r} in {selector}. The page has: {self.texts('body')}")
            raise

    def point(self, selector):
        """Move the mouse to the middle of the last element that matches."""
        self.see(selector)
        script = f"""{{
            const target = [...document.querySelectorAll({selector!r})].at(-1);
            target.scrollIntoView({{block: "nearest"}});
            const box = target.getClientRects()[0];
            ({{x: box.x + box.width / 2, y: box.y + box.height / 2}});
        }}"""
        place = self.run(script)
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        return place

    def click(self, selector):
        place = self.point(selector)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, key, shift=False):
        event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key], "modifiers": 8 * shift}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def choose_file(self, selector, path):
        handle = self.call("Runtime.evaluate", expression=f"document.querySelector({selector!r})")
        self.call("DOM.setFileInputFiles", files=[str(path)], objectId=handle["result"]["objectId"])

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


@contextmanager
def chromium(folder):
    """A browser that can reach nothing but 127.0.0.1, and keeps its files in `folder`."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        reason = "The page's tests need Chromium: apt-get install chromium"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    flags = [*_FLAGS.split(), _ONLY_LOOPBACK, f"--user-data-dir={folder}"]
    flags += [f"--disable-features={','.join(_UNUSED_FEATURES.split())}", "--no-startup-window"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # without which it refuses to run as root
    # Chromium reads commands from descriptor 3, and replies on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", program, *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"HOME": str(folder)}
    with subprocess.Popen(command, **pipes, env=environment, start_new_session=True) as process:
        try:
            yield Browser(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
