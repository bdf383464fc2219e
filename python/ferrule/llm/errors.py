"""What goes wrong with a model, its files or its prompt."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(ValueError):
    """A model that cannot be found, read or run as asked. The message names the cause."""


class UnknownArchitectureError(ModelError):
    """A model of a kind that `ferrule.llm` does not have."""


@contextmanager
def needs_extra(purpose: str) -> Iterator[None]:
    """Wraps the import of a package of the extra `llm`."""
    try:
        yield
    except ImportError as error:
        raise ModelError(
            f"{purpose} needs the package {error.name}. Run: pip install 'ferrule[llm]'"
        ) from error
