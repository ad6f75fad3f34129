"""What one would write without a plugin: Locust around `text_generation.Client`. Run by peers.py."""

import json
import random
import time
from pathlib import Path
from statistics import fmean

import gevent
from locust import User, events, task
from text_generation import Client

WORDS = ("time", "year", "people", "way", "day", "thing", "world", "life", "hand", "part")
"""Each is one token."""
ttfts, tpots = [], []


@events.init_command_line_parser.add_listener
def add_flags(parser):
    parser.add_argument("--input-tokens", type=int)
    parser.add_argument("--output-tokens", type=int)
    parser.add_argument("--means", help="where to write the mean TTFT and TPOT")


@events.init.add_listener
def set_clock(**_):
    """gevent's timers count from its last turn, so the imports would be taken off --run-time."""
    gevent.get_hub().loop.update_now()


@events.quitting.add_listener
def write_means(environment, **_):
    Path(environment.parsed_options.means).write_text(json.dumps([fmean(ttfts), fmean(tpots)]))


class Plain(User):
    def on_start(self):
        self.client = Client(self.host, timeout=120)

    @task
    def generate(self):
        options = self.environment.parsed_options
        prompt = " ".join(random.choices(WORDS, k=options.input_tokens))
        began = time.perf_counter()
        stream = self.client.generate_stream(prompt, max_new_tokens=options.output_tokens)
        times = [1000 * (time.perf_counter() - began) for _ in stream]
        ttfts.append(times[0])
        tpots.append((times[-1] - times[0]) / (len(times) - 1))
        events.request.fire(request_type="TGI", name="generate", response_time=times[-1], response_length=0)
