"""Fused collectives, and optimizers that average, clip and update as one operation."""

from _gradweld_backend import register as _register
from gradweld import fusion, hf, optim
from gradweld.client import Client, Handle, connect
from gradweld.distributed import client_of
from gradweld.errors import (
    AuthenticationError,
    DeadlineError,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    SkippedStepWarning,
    UnavailableError,
)

__all__ = [
    "AuthenticationError",
    "Client",
    "DeadlineError",
    "Error",
    "Handle",
    "InvalidArgumentError",
    "OutOfMemoryError",
    "SkippedStepWarning",
    "UnavailableError",
    "client_of",
    "connect",
    "fusion",
    "hf",
    "optim",
]

_register()  # In case torch was told not to load its plug-ins.
