import json
import subprocess
import sys

from tests.support.mock import HANG, RESET, Mock, response

WATCH = """
import msgspec, sys
from llm_users.plugin.master import scrape
import gevent, gevent.queue
from llm_users.config import Target

scrape.INTERVAL, scrape.TIMEOUT = 0.02, 1
url, samples = sys.argv[1] + "/metrics", gevent.queue.Queue()
watcher = gevent.spawn(scrape.Scraper(Target(url=sys.argv[1], metrics_url=url), url, samples.put).watch)
print(msgspec.json.encode(samples.get(timeout=60)).decode())
watcher.kill()
"""


def test_scraping_outlasts_every_kind_of_failure_and_warns_once():
    replies = iter([response(503), [RESET], [HANG], [b"garbage\r\n\r\n"], response(200, b"<html>")])
    good = response(200, b"tgi_queue_size 4\ntgi_batch_current_size 8\n")
    with Mock(pages={"/metrics": lambda _: next(replies, good)}) as mock:
        done = subprocess.run([sys.executable, "-c", WATCH, mock.url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sample = json.loads(done.stdout)
    assert sample.pop("time") > 1e9
    assert sample == {"url": mock.url, "queue": 4, "batch": 8, "cache": None}
    assert done.stderr.count("target.metrics_url") == 1
    assert "503" in done.stderr
    assert "Traceback" not in done.stderr
