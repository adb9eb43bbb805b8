import os
import pty
import re
import sys

import pytest

from prime_megatron.runs.progress import Display, format_duration
from tests.runs.folders import HOSTILE, UNPRINTABLE

STEP = {"step": 1, "reward/acc": 0.25, "actor/entropy": None, "time/step": 30.0}


def test_a_log_file_gets_one_plain_line_a_step(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    display = Display(0, 5)
    display.show_step({"step": 0, "val/acc": 0.05})
    display.phase("rollout")
    display.show_step(STEP)
    display.close()
    assert capsys.readouterr().out == (
        "step 0/5  held-out accuracy 5.0%\nstep 1/5  accuracy 25.0%  30.0 s  2 min 00 s left\n"
    )


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    screen, terminal = pty.openpty()
    with open(terminal, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        display = Display(0, 5)
        display.show_step(STEP)
        display.phase("[bold]rollout")
        display.close()
        assert sys.stdout is stream
        print("END", flush=True)
        output = b""
        while b"END" not in output:
            output += os.read(screen, 1 << 16)
    os.close(screen)
    shown = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output.decode())
    assert re.search(r"step 1/5 .*━.* accuracy 25.0%  2 min 00 s left \[bold\]rollout", shown)


def test_messages_stay_text(capsys):
    Display(0, 1).say(HOSTILE + UNPRINTABLE + ":smile:")
    assert capsys.readouterr().out == HOSTILE + r"\x1b[2J\x00\r\x9b\u202e\u2066\u2028\ud800:smile:" + "\n"


@pytest.mark.parametrize(("seconds", "text"), [(0.2, "0 s"), (59.6, "1 min 00 s"), (360_300, "100 h 05 min")])
def test_durations(seconds, text):
    assert format_duration(seconds) == text
