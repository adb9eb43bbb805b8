"""What a rank is doing, and whether it is getting anywhere. The supervisor's thread reads both."""

START_UP = "start-up"


class Heartbeat:
    def __init__(self) -> None:
        self.phase = START_UP
        self.beats = 0
        """The number of signs of progress so far, or 0 while no progress is expected."""

    def beat(self, phase: str | None = None) -> None:
        self.phase = phase or self.phase
        self.beats += 1

    def pause(self) -> None:
        """Pause the stall timer until the next beat, as for a download."""
        self.beats = 0
