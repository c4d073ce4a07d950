"""A page in Chromium that takes real clicks, through the DevTools protocol on a pair of pipes."""

import contextlib
import itertools
import json
import subprocess
import time
from pathlib import Path

from tests.browser import chromium
from torchkiln.tuning import service

(_LIBRARY,) = Path(service.__file__).parent.glob("assets/vendor/echarts-*.js")


class Page:
    def __init__(self, browser, address):
        self._browser, self._numbers, self._session = browser, itertools.count(1), {}
        self.problems = []  # Scripts' errors, and whatever the page's policy has blocked.
        self._target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **self._target, flatten=True)
        for domain in "Runtime", "Log":
            self.call(f"{domain}.enable")
        self.go(address)

    def go(self, address):
        self.call("Page.navigate", url=address)

    def reload(self):
        self.evaluate("window.isOld = true")
        self.call("Page.reload")
        self.wait_for("!window.isOld")

    def close(self):
        self._session = {}
        self.call("Target.closeTarget", **self._target)

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._browser.stdin.write(json.dumps(message).encode() + b"\0")
        self._browser.stdin.flush()
        while True:
            answer = json.loads(b"".join(iter(self._byte, b"\0")))
            if answer.get("id") == number:
                return answer["result"]
            match answer.get("params"):
                case {"exceptionDetails": {"exception": {"description": text}}} | {"args": text}:
                    self.problems.append(text)
                case {"entry": {"source": "security", "text": text}}:
                    self.problems.append(text)

    def _byte(self):
        byte = self._browser.stdout.read(1)
        assert byte, "Chromium has ended."
        return byte

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait_for(self, condition):
        end = time.monotonic() + 60
        while not self.evaluate(f"Boolean({condition})"):
            assert time.monotonic() < end and not self.problems, (condition, self.problems)
            time.sleep(0.05)

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((each) => each.textContent)")

    def wait_for_text(self, selector, text):
        """The page refreshes at once when its tab is shown again, which saves the wait for its next round."""
        has_text = f"document.querySelector({json.dumps(selector)})?.textContent.includes({json.dumps(text)})"
        self.wait_for(f"{has_text} || !document.dispatchEvent(new Event('visibilitychange'))")

    def click(self, selector, meanwhile=lambda: None):
        place = self.evaluate(f"""{{
            const element = document.querySelector({json.dumps(selector)});
            element.scrollIntoView({{ block: "center" }});
            const box = element.getBoundingClientRect();
            ({{ x: box.x + box.width / 2, y: box.y + box.height / 2 }});
        }}""")
        self.press(place, meanwhile=meanwhile)

    def press(self, place, until=None, meanwhile=lambda: None):
        """A click, or a drag `until` another place."""
        self.hover(place)
        self.call("Input.dispatchMouseEvent", type="mousePressed", button="left", clickCount=1, **place)
        meanwhile()
        if until:
            self.call("Input.dispatchMouseEvent", type="mouseMoved", button="left", **until)
        self.call("Input.dispatchMouseEvent", type="mouseReleased", button="left", clickCount=1, **(until or place))

    def hover(self, place):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)

    def choose(self, selector, value):
        element = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"Object.assign({element}, {{ value: {json.dumps(value)} }}).dispatchEvent(new Event('change'))")

    def chart(self, name, expression):
        """The expression sees the ECharts instance as `chart`."""
        return self.evaluate(f"""import("./vendor/{_LIBRARY.name}").then(({{ getInstanceByDom }}) => {{
            const chart = getInstanceByDom(document.getElementById("{name}"));
            return {expression};
        }})""")

    def series(self, name):
        """By the name of each series: its trials, or its points if it is a plain line."""
        pairs = (
            "chart.getOption().series.filter(Boolean).map(({ name, data }) => [name, data.map((d) => d.trial ?? d)])"
        )
        return dict(reversed(self.chart(name, pairs)))

    def painted(self, name):
        """The texts on a chart's canvas."""
        return self.chart(name, "chart.getZr().storage.getDisplayList(true).flatMap(({ style }) => style.text ?? [])")

    def point(self, name, x, y):
        """Where a chart shows these values."""
        self.evaluate(f"document.getElementById('{name}').scrollIntoView({{ block: 'center' }})")
        across, down = self.chart(name, f"chart.convertToPixel({{ xAxisIndex: 0, yAxisIndex: 0 }}, [{x}, {y}])")
        box = self.chart(name, "chart.getDom().getBoundingClientRect().toJSON()")
        return {"x": box["x"] + across, "y": box["y"] + down}


@contextlib.contextmanager
def running_browser():
    with chromium("--remote-debugging-pipe", "--window-size=1300,900") as command:
        # It reads descriptor 3 and writes 4, and ends when the first is closed.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        with subprocess.Popen([*shell, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as browser:
            yield browser
