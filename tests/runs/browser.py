"""Headless Chromium, driven over its DevTools pipe."""

import base64
import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

import psutil

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-features=BackForwardCache",  # so that Back builds a page anew, as it does for a file
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1400,1000",
]


class Browser:
    """One tab. `problems` holds the open page's exceptions, policy violations and requests."""

    def __init__(self, profile):
        flags = [*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        # Chromium reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._unread, self._session, self._loaded = b"", {}, False
        self.problems = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (reply := self._receive()):
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium does not answer"
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has exited"
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        event = message.get("method")
        if event == "Page.loadEventFired":
            self._loaded = True
        elif event == "Page.downloadProgress":
            self._saved = message["params"]["state"] != "inProgress"
        elif event in ("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening"):
            self.problems.append(message)
        elif event == "Network.requestWillBeSent":
            url = message["params"]["request"]["url"]
            if url != message["params"]["documentURL"] and not url.startswith("blob:"):  # a blob is the page's own
                self.problems.append(url)
        return message

    def open(self, path):
        self.problems = []
        self.load("Page.navigate", url="about:blank")  # or a page of the same address would keep its history's state
        self.load("Page.navigate", url=path.as_uri())

    def load(self, method, **params):
        self._loaded = False
        self.call(method, **params)
        while not self._loaded:
            self._receive()

    def leave_and_come_back(self):
        history = self.call("Page.getNavigationHistory")
        self.load("Page.navigate", url="about:blank")
        self.load("Page.navigateToHistoryEntry", entryId=history["entries"][history["currentIndex"]]["id"])
        self.settle()

    def settle(self):
        """Wait for two frames, by which scrolls and resizes have been reported to the page."""
        self.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    @contextmanager
    def window(self, width, height=800):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        try:
            self.settle()
            yield
        finally:
            self.call("Emulation.clearDeviceMetricsOverride")

    def download(self, selector, folder):
        """Press a button with the keyboard, and return the file that this saves."""
        self.call("Page.setDownloadBehavior", behavior="allow", downloadPath=str(folder))
        self._saved = False
        self.press(selector, "Enter")
        while not self._saved:
            self._receive()
        [path] = folder.iterdir()
        return path

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="node.textContent"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => {expression})")

    def choose(self, name, index):
        self.each(f'select[name="{name}"]', f"(node.selectedIndex = {index}, node.dispatchEvent(new Event('change')))")

    def hover(self, selector):
        """Move the mouse to the middle of the first match, and give the tooltip's text."""
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **self._middle(selector))
        return self.tooltip()

    def tap(self, selector):
        self.call("Emulation.setTouchEmulationEnabled", enabled=True)
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[self._middle(selector)])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self.evaluate("new Promise(done => setTimeout(done, 400))")  # a tap becomes a click after a delay
        self.call("Emulation.setTouchEmulationEnabled", enabled=False)
        return self.tooltip()

    def press(self, selector, *keys):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        for key in keys:
            code = {"Enter": {"windowsVirtualKeyCode": 13, "text": "\r"}, "Escape": {"windowsVirtualKeyCode": 27}}
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key, **code.get(key, {}))
        return self.tooltip()

    def tooltip(self):
        return self.evaluate("(node => node.hidden ? null : node.innerText)(document.getElementById('tooltip'))")

    def _middle(self, selector):
        box = self.evaluate(
            f"(node => (node.scrollIntoView({{block: 'center'}}), node.getClientRects()[0].toJSON()))"
            f"(document.querySelector({json.dumps(selector)}))"
        )
        return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def cpu_seconds(self):
        """The CPU time of all of Chromium's processes so far, with those that have ended."""
        root = psutil.Process(self._process.pid)
        return sum(sum(process.cpu_times()[:4]) for process in [root, *root.children(recursive=True)])

    def close(self):
        self._process.terminate()
        self._process.communicate()
