"""What every simulated worker has in common."""


class StandInWorker:
    """A subclass's `send` sets `reply`."""

    def receive(self, timeout):
        return self.reply

    def output(self):
        return ""

    def close(self):
        pass
