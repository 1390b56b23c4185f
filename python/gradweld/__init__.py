"""Gradient averaging, clipping and the optimizer update, as one fused operation."""

from gradweld import optim
from gradweld.client import Client, Handle, connect
from gradweld.errors import (
    AuthenticationError,
    DeadlineError,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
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
    "UnavailableError",
    "connect",
    "optim",
]
