"""Reports of each kind of run, and a way to read a page without a browser."""

import json
import re
from html.parser import HTMLParser

from llm_users.config import dump_config
from llm_users.metrics.search import Search
from llm_users.reports.html import render
from tests.support.records import START, failure, record, run_of, synthetic_run

MARKUP = '</script><img src=x onerror="document.title=1"><!--<script>{{ 7 * 7 }}'
SLO = {"slo.ttft_ms": 250, "slo.tpot_ms": 35, "slo.attainment": 0.95, "slo.max_error_rate": 0.05}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.headings, self.rows, self.charts, self.text = [], [], [], [], ""
        self._inside = None
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
        if tag != "small":
            self._inside = dict(attrs).get("type", tag)

    def handle_endtag(self, tag):
        self._inside = None

    def handle_data(self, data):
        if self._inside == "application/json":
            self.charts += json.loads(data, parse_constant=int)  # int refuses NaN and Infinity
        elif self._inside not in ("script", "style"):
            self.text += data
        if self._inside == "h2":
            self.headings.append(data)
        elif self._inside in ("td", "th"):
            self.rows[-1][-1] += data

    def row(self, name):
        return next(row for row in self.rows if row[0] == name)

    def chart(self, title, index=0):
        return [chart for chart in self.charts if title in chart["title"]][index]


def report_of(run, server=(), search=None):
    tally = run.tally()
    return render(tally.summary(), tally.charts(), dump_config(run.config), list(server), search)


def samples(seconds):
    return [{"time": START + at, "queue": at % 7, "batch": 16, "cache": 0.25} for at in seconds]


def sweep():
    mix = {"workload.scenarios": [{"name": "chat"}, {"name": "rag"}], "cost_per_hour": 4.5}
    settings = {**SLO, **mix}
    return synthetic_run(
        settings, rates=(5, 10, 20, 30), duration=15, failures=0.02, scenarios=("chat", "rag"), turns=2
    )


def searched():
    """A run and its search.json, over the first loads that the search asks for."""
    settings = {**SLO, "search": {"over": "rate", "min": 4, "max": 32, "step_duration": 15}}
    run = synthetic_run(settings, rates=(4, 8, 16, 32), duration=15)
    search = Search(run.config)
    for stage in run.summary()["stages"]:
        search.observe(stage)
    return run, search.result()


def with_markup():
    settings = {"target.model": MARKUP, "target.params": {"stop": MARKUP}}
    records = [record(1, scenario=MARKUP), record(2), failure(3, MARKUP, MARKUP + "\u202e\x1b[31m")]
    return run_of(records, settings, warnings=[MARKUP])


def every_report():
    run, search = searched()
    return {
        "sweep": report_of(sweep(), samples(range(60))),
        "search": report_of(run, search=search),
        "failures": report_of(run_of([failure(at / 10) for at in range(100)], SLO)),
        "one": report_of(run_of([record(0)], duration=None)),
        "none": report_of(run_of([])),
        "unstreamed": report_of(synthetic_run(streams=False, duration=20)),
        "markup": report_of(with_markup()),
    }


def reading_of(run):
    """What the live page reads of a run 10 s after its start."""
    recent = run.tally(clock=lambda: START + 10).recent(10)
    return recent | {"in_flight": 3, "cpu": 0.25, "queue": None, "batch": None, "cache": None}


def prometheus_samples(text):
    """Series and their values. Every line must be of the text format, and every series declared."""
    found, declared = {}, None
    for line in text.splitlines():
        if kind := re.fullmatch(r"# TYPE (\w+) (?:counter|gauge)", line):
            declared = kind[1]
        elif not line.startswith("# HELP "):
            sample = re.fullmatch(r'((\w+)(?:\{\w+="(?:[^"\\]|\\[\\"n])*"\})?) (\S+)', line)
            assert sample and sample[2] == declared and sample[1] not in found, line
            found[sample[1].removeprefix("llm_users_")] = float(sample[3])
    return found
