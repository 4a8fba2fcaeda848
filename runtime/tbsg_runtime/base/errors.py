"""The one exception that users see, and ways to turn others into it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class TbsgError(Exception):
    """A fault in the input or the machine. The message names the cause and, where there is one, the remedy."""


class DamagedBundleError(TbsgError):
    """No other backend or precision should be tried in place of the damaged one."""


class LongQueryError(TbsgError):
    """A sentence has more tokens than the text encoder reads."""


class FileFault(ValueError):
    """What is wrong with a file, from a check that does not know its name. `naming` makes a `TbsgError` of it."""


def is_full_disk(error: BaseException) -> bool:
    """Also a quota that is used up, and a cap on the size of files."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def describe(error: Exception) -> str:
    """One line for an exception raised by a library."""
    from pydantic import ValidationError  # The limits import this module, and --help imports them.

    if isinstance(error, ValidationError):
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            return f"unknown key '{key}'"
        message = first["msg"].removeprefix("Value error, ")
        return f"{key}: {message}" if key else message
    if reason := getattr(error, "strerror", None):  # The system's errors have one, and FFmpeg's.
        return str(reason)
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def naming(path: Path | str, kind: str) -> Iterator[None]:
    """Give a `FileFault` or a system error the file's name. Any other exception is a bug of ours, and passes."""
    try:
        yield
    except (FileFault, OSError) as error:
        if is_full_disk(error):  # from something written meanwhile
            raise
        raise TbsgError(f"{path} cannot be read as {kind}: {describe(error).rstrip('.')}.") from error


@contextmanager
def parsing() -> Iterator[None]:
    """For one call into another library's parser, and none of our logic. They raise any type on corrupt bytes."""
    try:
        yield
    except (TbsgError, FileFault, OSError):
        raise
    except KeyError as error:
        raise FileFault(f"{error} is missing") from error
    except Exception as error:
        raise FileFault(describe(error)) from error


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """`parsing`, where the file's name is known."""
    with naming(path, kind), parsing():
        yield


@contextmanager
def unnamed() -> Iterator[None]:
    """Inside `naming`, for checks that do not know the file: their errors get its name too."""
    try:
        yield
    except TbsgError as error:
        raise FileFault(str(error)) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk as `path`'s. The system names no file, or only a scratch one."""
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def explain(error: Exception) -> str | None:
    """The message for a fault of the input or the machine. None means a bug of ours, which keeps its traceback."""
    if isinstance(error, TbsgError):
        return str(error)
    if isinstance(error, OSError) and is_full_disk(error):
        name = error.filename or "The output"
        return f"{name} could not be written: {describe(error)}. Free some space, or write to another disk."
    if isinstance(error, OSError):
        return f"{error.filename}: {describe(error)}." if error.filename else f"{describe(error)}."
    if isinstance(error, MemoryError):
        return "There is not enough memory."
    if isinstance(error, ModuleNotFoundError):
        return f"This needs '{error.name}', which is not installed. In a clone of tbsg, run: pip install ."
    return None
