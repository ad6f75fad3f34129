"""Reads the Prometheus pages of the server and of its GPUs, from just before the load until just after it."""

import logging
import math
import time
from bisect import bisect
from collections.abc import Callable, Mapping

import gevent
from gevent.event import Event
from gevent.pool import Group

from llm_users.clients import fetch
from llm_users.config import Config, Target
from llm_users.config.secrets import filled_url
from llm_users.errors import InputError
from llm_users.metrics.server import GpuParser, GpuSample, MetricsParser, ServerSample
from llm_users.metrics.tally.stage import SETTLING_SHARES
from llm_users.plugin.schedule import Schedule

logger = logging.getLogger(__name__)

INTERVAL = 1.0
GPU_INTERVAL = 0.25
"""For one exporter. It is how closely an update of its figures is dated."""
TIMEOUT = 5.0
LONGEST_WAIT = 1.0
"""How long the load's start or end waits for a page that has not been answering."""
SLOWEST = 30.0
"""The longest pause between tries at a URL that keeps failing."""
SHARE_OF_LOOP = 0.005
"""The most CPU that reading a page may take on average: a very long one is read less often."""
_EDGE_LEAD = 0.05
"""A page is asked this long before an edge, so that its answer holds nothing of what follows."""
_POLL = 0.2

_OnPage = Callable[[bytes, bool], None]
"""Takes a page, and whether it is of an edge. Raises InputError for one that is of no use."""


class _Scraper:
    """Reads one page. A failure is logged once, and the run goes on. `key` is the config's for its URL."""

    def __init__(self, target: Target, url: str, key: str, interval: float, on_page: _OnPage) -> None:
        self._target, self._url, self._key, self._on_page = target, url, key, on_page
        self._interval = self._pause = interval
        self._logged_failure = self.answers = False
        self.tried = Event()

    def watch(self, now: Callable[[], float], edges: list[float]) -> None:
        """Read it at its interval and at each edge, until killed. `edges` is sorted, and may change."""
        edge = True
        while True:
            began = now()
            self.scrape(TIMEOUT, edge)
            due = max(began + self._pause, now() + self._interval / 10)
            while True:
                next_edge = edges[at] if (at := bisect(edges, began)) < len(edges) else math.inf
                if (wait := min(due, next_edge) - now()) <= 0:
                    break
                gevent.sleep(min(wait, _POLL))
            edge = next_edge <= now()

    def scrape(self, timeout: float, edge: bool) -> None:
        try:
            status, body = fetch(self._target, filled_url(self._target, self._url), timeout)
            if status != 200:
                raise InputError(f"it answered with status {status}")
            cpu = time.thread_time()
            self._on_page(body, edge)
            self._pause, self.answers = max(self._interval, (time.thread_time() - cpu) / SHARE_OF_LOOP), True
        except Exception as error:
            self._pause, self.answers = min(self._pause * 2, SLOWEST), False
            if not self._logged_failure:
                self._logged_failure = True
                # Only a URL that the user named is worth a warning; a guessed one often has no page.
                level = logging.WARNING if getattr(self._target, self._key) else logging.DEBUG
                message = "Could not read target.%s; the run goes on without it: %s"
                logger.log(level, message, self._key, error)
        self.tried.set()


class Scrapers:
    """Call `start` before the load, `hand_to` once there are results, and `stop` after the drain."""

    def __init__(self, config: Config, pages: Mapping[str, str], now: Callable[[], float]) -> None:
        """`pages` has the URL of the metrics by that of the replica."""
        self._config, self._now, target = config, now, config.target
        self._early: list[ServerSample | GpuSample] = []
        self._add: Callable[[ServerSample | GpuSample], None] = self._early.append
        self._edges: list[float] = []
        self._greenlets = Group()
        self._servers = [self._server(each, pages[each.url]) for each in target.replicas if each.url in pages]
        self._exporters = [self._exporter(url) for url in target.gpu_metrics_urls]

    def start(self) -> None:
        for scraper in self._servers:
            self._greenlets.spawn(scraper.watch, self._now, self._edges)
        for scraper in self._exporters:
            self._greenlets.spawn(scraper.watch, self._now, [])
        if self._servers:
            gevent.wait([scraper.tried for scraper in self._servers], LONGEST_WAIT)

    def hand_to(self, add: Callable[[ServerSample | GpuSample], None]) -> None:
        self._add = add
        for sample in self._early:
            add(sample)

    def follow(self, schedule: Schedule) -> None:
        """Also scrape where the warm-up ends, and wherever a stage's figures may begin."""
        load, edges = self._config.load, {schedule.measured_from}
        for phase in schedule.phases:
            if phase.stage is not None:
                settles = load.sweep and phase.stage < len(load.stages)
                seconds = load.stages[phase.stage].duration if settles else 0
                edges |= {phase.start + share * seconds for share in SETTLING_SHARES}
        self._edges[:] = sorted(edge - _EDGE_LEAD for edge in edges if edge > schedule.start)

    def stop(self, last_scrape: bool = True) -> None:
        self._greenlets.kill()
        for scraper in self._servers if last_scrape else ():
            self._greenlets.spawn(scraper.scrape, 2 * LONGEST_WAIT if scraper.answers else LONGEST_WAIT, True)
        self._greenlets.join()

    def _server(self, replica: Target, url: str) -> _Scraper:
        models = [replica.model, *(name for each in self._config.workload.scenarios for name in each.models)]
        parser = MetricsParser(not replica.description.streams, list(filter(None, models)))
        gpus = GpuParser()
        is_first = True

        def on_page(body: bytes, edge: bool) -> None:
            nonlocal is_first
            sample = parser.read(body, round(self._now(), 3), replica.url)
            sample.edge, was_first, is_first = edge, is_first, False
            if not replica.gpu_metrics_urls and b"gpu_uuid=" in body:
                self._add_gpus(gpus.read(body, sample.time, replica.url))
            # A server may have no metric until its first request. Its counters then start from 0.
            if not sample.is_empty or (was_first and (not body.strip() or b"# TYPE " in body)):
                self._add(sample)
            elif replica.metrics_url:
                raise InputError("its page holds no metric that we know")

        return _Scraper(replica, url, "metrics_url", INTERVAL, on_page)

    def _exporter(self, url: str) -> _Scraper:
        """It is another program than the server, even on the same host, so it is sent no credentials."""
        target, parser = self._config.target, GpuParser()
        anonymous = {"url": url, "headers": {}} | dict.fromkeys(("api_key_env", "cert_file", "key_file"))

        def on_page(body: bytes, _: bool) -> None:
            if (sample := parser.read(body, round(self._now(), 3), url)) is None:
                raise InputError("its page holds no GPU's energy or power")
            self._add_gpus(sample)

        interval = min(GPU_INTERVAL * len(target.gpu_metrics_urls), INTERVAL)
        return _Scraper(target.model_copy(update=anonymous), url, "gpu_metrics_url", interval, on_page)

    def _add_gpus(self, sample: GpuSample | None) -> None:
        if sample and sample.joules:
            self._add(sample)
