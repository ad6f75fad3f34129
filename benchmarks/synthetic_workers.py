"""Workers that send no request, and answer each job with a made-up record. Run by master.py."""

import locust  # noqa: F401  (It patches the standard library, so it comes first)

# isort: split
import json
import math
import random
import sys
import time
import zlib
from collections import Counter, deque
from functools import cache
from itertools import accumulate
from pathlib import Path

import gevent
import msgspec
from locust import User, argument_parser
from locust.env import Environment

from llm_users import __version__
from llm_users.datatypes.record import Record, pack_gaps
from llm_users.plugin import messages
from llm_users.plugin.link import Link
from llm_users.plugin.schedule import Schedule
from llm_users.plugin.worker.stats import log_tokens, publish
from llm_users.reports.folder import encode_records

REPORT_EVERY = 0.2
DIFFERENT_REPLIES = 256


@cache
def made_up_gaps(tokens, tpot_ms, seed):
    """Packed, and their sum in milliseconds."""
    draw = random.Random(seed).lognormvariate
    gaps_ms = [tpot_ms * draw(0, 0.1) for _ in range(tokens - 1)]
    return pack_gaps([at / 1000 for at in accumulate(gaps_ms, initial=0)]), sum(gaps_ms)


class Model(User):
    """The name of the class that `llm-users run` has. An open loop starts none."""


class SyntheticWorker:
    def __init__(self, port, ttft_ms, tpot_ms, totals):
        self._ttft_ms, self._tpot_ms, self._totals = ttft_ms, tpot_ms, totals
        self._run = self._drain_asked = self._arrived = 0
        self._name, self._start = "", math.inf
        self._open = deque()
        self._environment = Environment(user_classes=[Model])
        self._environment.events.report_to_master.add_listener(
            lambda data, **_: data.update({messages.VERSION_KEY: __version__})
        )
        self.runner = self._environment.create_worker_runner("127.0.0.1", port)
        self._link = Link(self.runner, self._receive, master=False)

    def _send(self, message):
        self._link.send(self._run, message)

    def _receive(self, _sender, run, message):
        match message:
            case messages.Prepare():
                self._run, self._name = run, message.worker
                self._send(messages.Ready())
                self.runner.greenlet.spawn(self._report)
            case Schedule():
                self._start = message.start
            case messages.Deal():
                self._totals["late_jobs"] += sum(self._start + job.at < time.time() for job in message.jobs)
                self._open.extend(map(self._record, message.jobs))
            case messages.Drain():
                self._drain_asked = message.number

    def _record(self, job):
        (turn,) = job.turns
        tokens, ttft_ms = turn.output_tokens, self._ttft_ms * random.lognormvariate(0, 0.2)
        gaps, decode_ms = made_up_gaps(tokens, self._tpot_ms, job.index % DIFFERENT_REPLIES)
        return Record(
            status="ok",
            start=round(self._start + job.at, 6),
            elapsed=round(job.at, 6),
            ttft_ms=round(ttft_ms, 3),
            tpot_ms=round(decode_ms / (tokens - 1), 3),
            e2e_ms=round(ttft_ms + decode_ms, 3),
            input_tokens=turn.input_tokens,
            prompt_tokens=turn.input_tokens,
            output_tokens=tokens,
            requested_tokens=tokens,
            measured_tokens=float(tokens),
            counted_by="server",
            finish_reason="length",
            gaps=gaps,
            worker=self._name,
        )

    def _report(self):
        while True:
            gevent.sleep(REPORT_EVERY)
            ended, now = [], time.time()
            while self._open and self._open[0].start + self._open[0].e2e_ms / 1000 <= now:
                ended.append(self._open.popleft())
            # A zero that has crossed the link is written out, and one that was never set is not.
            lines = encode_records(msgspec.msgpack.decode(msgspec.msgpack.encode(ended), type=list[Record]))
            if ended:
                # Locust's own stats messages grow with the rows, not with the requests in them.
                publish(self._environment, ended[0], {})
                log_tokens(self._environment, ended[:1])
                self._totals.update(records=len(ended), checksum=sum(map(zlib.crc32, lines.splitlines(True))))
                self._totals["last"] = now
            self._arrived += len(ended)
            started = sum(record.start <= now for record in self._open)
            drained = 0 if self._open else self._drain_asked
            self._send(
                messages.Report(
                    time=now,
                    batch=messages.Batch(ended, [None] * len(ended), [None] * len(ended)),
                    latest_output=now,
                    jobs=messages.Jobs(arrived=self._arrived + started, running=len(self._open)),
                    in_flight=len(self._open),
                    drained=drained,
                    started=True,
                )
            )


def main(port, count, ttft_ms, tpot_ms, out):
    # Each worker here would stall all the others by building an argument parser as the run starts.
    argument_parser.default_args_dict = cache(argument_parser.default_args_dict)
    argument_parser.default_args_dict()
    totals = Counter(records=0, checksum=0, late_jobs=0, last=0)
    workers = [SyntheticWorker(int(port), float(ttft_ms), float(tpot_ms), totals) for _ in range(int(count))]
    for worker in workers:
        worker.runner.greenlet.join()
    Path(out).write_text(json.dumps(totals))


if __name__ == "__main__":
    main(*sys.argv[1:])
