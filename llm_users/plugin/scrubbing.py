"""Takes the secrets of all of a config's targets out of a text that is to be stored."""

from collections.abc import Callable
from functools import reduce

from llm_users.clients.scrubbing import scrubber
from llm_users.config import Config


def scrubber_for(config: Config) -> Callable[[str], str]:
    scrubs = [scrubber(target) for target in (config.target, *config.targets.values())]
    return lambda text: reduce(lambda cleaner, scrub: scrub(cleaner), scrubs, text)
