"""The ways in which a case ends without a number."""


class Skip(NotImplementedError):
    """This commit, JAX or machine cannot run the case. asv shows it as n/a."""


class WrongResultError(AssertionError):
    """A result differs from its reference, so it is not timed."""


class MeasurementError(RuntimeError):
    """The number would not be what the series' name promises."""


class ManifestError(ValueError):
    """A mistake in workloads.toml. The message is one line."""
