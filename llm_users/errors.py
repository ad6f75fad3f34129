"""Exit statuses, and the error that stands for bad input."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FELL_SHORT = 1
    BAD_INPUT = 2
    UNTRUSTED = 3
    SIGINT = 130
    SIGTERM = 143


class InputError(Exception):
    """Something that the user can put right. The message names the cause and the fix.

    Commands print it with no traceback and end with status 2.
    """
