"""Every error that a user is meant to read.

SetupError                  start-up failed; one line and a non-zero exit
ServeError                  one request failed; carries its HTTP status
  RenderError               400, the caller's fault
    ContextOverflow         400, with the code on which agents shorten their history
    LimitError              413
  Unauthorized              401
  Forbidden                 403
  NotFound                  404
  FingerprintMismatch       409
  Overloaded                429
  Unavailable               503
    Quarantined             503, and not to be sent again
"""

from typing import NoReturn


class SetupError(Exception):
    """A model, file, flag or port cannot be used. The message says which and why."""


class ServeError(Exception):
    status = 500
    code: str | None = None  # For the error's body, in place of the status.
    retry_after_s: int | None = None
    forbids_retry = False

    def __init__(self, message: str, *, param: str | None = None) -> None:
        """`param` is the path of the field at fault, such as `messages[2].content`."""
        super().__init__(message)
        self.message = message
        self.param = param


class RenderError(ServeError, ValueError):
    """The request cannot be served as it stands."""

    status = 400


class ContextOverflow(RenderError):
    """The prompt leaves no room for a reply."""

    code = "context_length_exceeded"


class LimitError(RenderError):
    """The request passes a size limit. The message names it, and its flag if it has one."""

    status = 413


class Unauthorized(ServeError):
    status = 401


class Forbidden(ServeError):
    status = 403


class NotFound(ServeError):
    status = 404


class FingerprintMismatch(ServeError):
    """The token IDs come from a renderer that this worker does not match."""

    status = 409


class Overloaded(ServeError):
    status = 429
    retry_after_s = 1


class Unavailable(ServeError):
    status = 503
    retry_after_s: int | None = 1


class Quarantined(Unavailable):
    """Workers keep dying under this request."""

    retry_after_s = None
    forbids_retry = True


def refuse(param: str, complaint: str) -> NoReturn:
    raise RenderError(f"{param} {complaint}", param=param)
