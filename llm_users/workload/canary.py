"""Codes that a prompt asks to have back, which show when a server gives one request's text to another.

A code is signed with the run's salt. So any worker can tell a code of this run from one that a model made up
or mangled, and no list of codes is kept.
"""

import hashlib
import re

_CODE = re.compile(r"ZQ[0-9A-F]{14}", re.IGNORECASE)


def _digest(salt: int, text: str, size: int) -> str:
    return hashlib.blake2b(f"{salt} {text}".encode(), digest_size=size).hexdigest().upper()


def make_code(salt: int, job: int, turn: int) -> str:
    number = _digest(salt, f"{job} {turn}", 4)
    return f"ZQ{number}{_digest(salt, number, 3)}"


def instruction(code: str) -> str:
    return f"Begin your reply with the code {code}."


def request_id(code: str) -> str:
    """The id of the request that carries `code`, by which a failure on any worker can name it."""
    return f"canary-{code.removeprefix('ZQ').lower()}"


def codes_in(text: str, salt: int) -> list[str]:
    codes = dict.fromkeys(code.upper() for code in _CODE.findall(text))
    return [code for code in codes if code[10:] == _digest(salt, code[2:10], 3)]
