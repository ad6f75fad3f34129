"""The server's own view of the load, read from its Prometheus metrics."""

import logging
import time
from collections.abc import Callable

import gevent

from llm_users.clients import fetch
from llm_users.config import Target
from llm_users.config.secrets import filled_url
from llm_users.errors import InputError
from llm_users.metrics.server import MetricsParser, ServerSample

logger = logging.getLogger(__name__)

INTERVAL = 1.0
TIMEOUT = 5.0
SLOWEST = 30.0
"""The longest pause between tries at a URL that keeps failing."""
SHARE_OF_LOOP = 0.005
"""The most CPU that reading a page may take on average: a very long one is read less often."""


class Scraper:
    """Reads the page at `url` for one replica, `target`. A failure is logged once; the run goes on."""

    def __init__(self, target: Target, url: str, on_sample: Callable[[ServerSample], None]) -> None:
        self._target, self._url, self._on_sample = target, url, on_sample
        self._parser = MetricsParser(triton_schedules=not target.description.streams)
        self._pause = INTERVAL
        self._logged_failure = False

    def watch(self) -> None:
        """Take a sample about once a second, until killed."""
        while True:
            began = time.monotonic()
            self.sample(TIMEOUT)
            gevent.sleep(max(self._pause - (time.monotonic() - began), INTERVAL / 10))

    def sample(self, timeout: float) -> None:
        target = self._target
        try:
            status, body = fetch(target, filled_url(target, self._url), timeout)
            if status != 200:
                raise InputError(f"it answered with status {status}")
            cpu = time.thread_time()
            sample = self._parser.read(body, round(time.time(), 3), target.url)
            self._pause = max(INTERVAL, (time.thread_time() - cpu) / SHARE_OF_LOOP)
            if not sample.is_empty:
                self._on_sample(sample)
            elif target.metrics_url:
                raise InputError("its page holds no queue, batch or cache metric that we know")
        except Exception as error:
            self._pause = min(self._pause * 2, SLOWEST)
            if not self._logged_failure:
                self._logged_failure = True
                # Only a URL that the user named is worth a warning; a guessed one often has no page.
                level = logging.WARNING if target.metrics_url else logging.DEBUG
                logger.log(level, "Could not read target.metrics_url; the run goes on without it: %s", error)
