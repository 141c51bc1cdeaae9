"""The time that policies are told."""


class PassClock:
    """Counts time in passes over the model: 7.5 is halfway through the eighth. The driving thread owns it."""

    def __init__(self) -> None:
        self.pass_count = 0
        self.position = 0.0

    def advance(self, position: float) -> float:
        """Move on to the stage at `position` of a pass, from 0 to below 1, and return the time."""
        now = self.pass_count + position
        if position <= self.position:  # Stages come in order, so this one belongs to the next pass.
            self.pass_count += 1
            now += 1
        self.position = position
        return now
