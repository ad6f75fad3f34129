"""Ways to read our pages without a browser."""

import json
import re
from html.parser import HTMLParser

from llm_users.reports.live import Reading, ServerLoad
from tests.support.records import START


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


def reading_of(run, **fields):
    """What the live page reads of a run 10 s after its start."""
    tally = run.tally(clock=lambda: START + 10)
    fields = {"in_flight": 3, "cpu": 0.25, "silent_s": 0, "server": ServerLoad(), **fields}
    return Reading(recent=tally.recent(10), generator=tally.generator(), **fields)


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
