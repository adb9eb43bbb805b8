"""What this process is doing, and whether it is getting anywhere. The supervisor's thread reads both."""

phase = "start-up"
beats = 0


def beat(new_phase: str | None = None) -> None:
    global phase, beats
    phase = new_phase or phase
    beats += 1
