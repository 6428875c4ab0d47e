"""The error that tells "cannot serve this call" apart from "this call is wrong"."""


class UnsupportedError(ValueError):
    """An implementation cannot serve these arguments on this platform; the message says why."""
