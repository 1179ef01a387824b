"""Every exception that promptmill raises. Each has a `code` that is stable and safe to match on."""


class PromptmillError(Exception):
    """The base of all our errors. The message says what was wrong, where, and what to do."""

    code = "error"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code


class UsageError(PromptmillError, ValueError):
    """An argument, an option or an input that cannot be used as it was given."""

    code = "usage"


class RequestError(PromptmillError):
    """Why one request failed. It is the `error` of that request's output."""

    code = "invalid_request"


class JobError(PromptmillError):
    """A job is missing, conflicts with another of its name, or cannot go on."""

    code = "job_error"


class PoolError(PromptmillError):
    """The broker or the workers could not start, could not be reached, or have stopped."""

    code = "pool_error"


class AccessError(PoolError):
    """A key is missing, revoked or for another pool; or, with the code "forbidden", its role may not do this."""

    code = "unauthorized"


class StateError(PromptmillError):
    """A state folder is damaged, in use, from a newer release, or on a full disk."""

    code = "state_error"


class Terminated(BaseException):
    """To SIGTERM and SIGHUP what KeyboardInterrupt is to Ctrl-C. Only the command line raises it."""


class WaitTimeoutError(PromptmillError, TimeoutError):
    """A call's `timeout` passed."""

    code = "timeout"


_KINDS: dict[str, type[PromptmillError]] = {
    **{kind.code: kind for kind in (UsageError, StateError, AccessError)},
    "forbidden": AccessError,
    **dict.fromkeys(("pool_error", "no_worker", "control_failed", "protocol_error", "refused"), PoolError),
}


def from_code(code: str, message: str, otherwise: type[PromptmillError] = JobError) -> PromptmillError:
    """An error that came from another process. Its class follows from its code, whichever way it came."""
    return _KINDS.get(code, otherwise)(message, code)
