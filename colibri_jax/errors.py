"""The errors a user can cause and cure. Each message says what was found, what was needed and what to do."""


class ColibriError(Exception):
    """The base of every error that the command line reports as one message, without a traceback."""


class SettingsError(ColibriError, ValueError):
    """A setting is unknown, has a bad value or contradicts another."""


class ModelError(ColibriError):
    """A model is missing, damaged, or of a kind that is not supported."""


class StoreError(ColibriError):
    """A store cannot be written or read, or is damaged."""


class FetchError(StoreError):
    """A file of a store cannot be brought from its server."""


class BudgetError(ColibriError):
    """The memory budget is too small. `needed_bytes` is the smallest one that works."""

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class PromptError(ColibriError, ValueError):
    """A prompt is empty, malformed or longer than the context."""


class RequestError(PromptError):
    """A request's messages, tools or schema are malformed. `param` names the part that is, if that is known."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class MachineError(ColibriError):
    """A probe of the machine failed, or the machine lacks something that was asked for."""


class RecordError(ColibriError):
    """A trace, a run folder or a session cannot be read or written."""
