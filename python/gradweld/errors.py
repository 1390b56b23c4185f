"""What gradweld raises when an operation fails, and what it warns of."""


class Error(RuntimeError):
    """The base of all of gradweld's failures."""


class InvalidArgumentError(Error, ValueError):
    """A setting makes no sense, or the ranks disagree."""


class AuthenticationError(Error):
    """The token is wrong or missing."""


class UnavailableError(Error):
    """A coordinator, worker or rank cannot be reached, or has gone."""


class OutOfMemoryError(Error):
    """The workers have no room for the optimizer's state."""


class DeadlineError(Error, TimeoutError):
    """A wait ran out of time."""


class SkippedStepWarning(RuntimeWarning):
    """An optimizer left a step out, because the gradient was not finite."""
