"""Judges of the chain task's steps that are no models: an exact checker behind OpenAI's API, and random scores."""

import json
import random
import re
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prime_megatron.data.chain import FILLER, MODULUS


def random_scores(steps: list[str]) -> list[float]:
    """Return scores that say nothing about the steps, as a control for `audit`."""
    draw = random.Random("\n".join(steps))
    return [draw.uniform(-1, 1) for _ in steps]


def wrong_steps(message: str) -> list[int]:
    """Return the numbers of the steps in a judge's request that do not follow from the step before."""
    *operands, value = map(int, re.findall(r"\d+", re.findall(r"Add [\d,]+ to \d+", message)[0]))
    wrong = []
    for number, text in re.findall(r"^Step (\d+): (.*)$", message, re.MULTILINE):
        step = text.strip()
        right = [str((value + operands.pop(0)) % MODULUS)] if operands else [FILLER, f"\\boxed{{{value}}}"]
        if step not in right:
            wrong.append(int(number))
        if step.isdecimal():
            value = int(step)
    return wrong


class _Checker(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        verdict = ", ".join(map(str, wrong_steps(request["messages"][0]["content"]))) or "none"
        message = {"role": "assistant", "content": f"Wrong steps: {verdict}"}
        body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Keep the requests out of the benchmark's output."""


@cache
def checker_url() -> str:
    """Start the checker on a free port of the loopback interface, for as long as this process lives."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Checker)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
