"""Name the extra that a missing package belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager

from tbsg_runtime.base.errors import TbsgError


@contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise TbsgError(
            f"{what} needs '{error.name}', which is not installed. In a clone of tbsg, run: pip install '.[{extra}]'"
        ) from error
