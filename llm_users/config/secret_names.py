"""The one list of names whose values are secrets."""

import re
from enum import Flag, auto
from functools import lru_cache


class Place(Flag):
    """Where a name stands. `key` and `token` mean a secret in a header, but seldom in a model's settings."""

    FIELD = auto()
    """Any named value that is sent. A literal secret there is replaced by a variable."""
    HEADER = auto()
    QUERY = auto()
    """A literal secret in a config's header or query is refused."""
    OPTION = auto()
    """An option that a locustfile adds."""


_NAMES = {
    r"secret|passw|credential|cookie|authorization": ~Place(0),
    r"key|token(?!s|iz)|auth(?!or(?!isation))": ~Place.FIELD,
    r"(api|access|private|subscription|functions|auth|license)[_-]?key(_?id)?$|^(key|token)$|passphrase"
    r"|(api|access|auth|bearer|session|security|refresh|id|hf)[_-]?token$"
    r"|(^|[_.-])(pwd|pass|passcode|sig|signature|hmac|jwt|bearer|auth)(-?\d+)?$": Place.FIELD | Place.OPTION,
    r"^(sig|signature|code)$": Place.QUERY,
    r"auth|(^|[_.-])(pwd|jwt|hmac|bearer)[_.-]": Place.OPTION,
}


@lru_cache(maxsize=1024)
def is_secret_name(name: str, place: Place = Place.FIELD) -> bool:
    return any(place in places and re.search(pattern, name, re.I) for pattern, places in _NAMES.items())
