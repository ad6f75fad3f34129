"""The routes of the stored runs: their list, their files, and the pages that compare them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from flask import Response, redirect, request, send_file

from llm_users.errors import InputError
from llm_users.limits import SETUPS, STORED_RUNS, TREND_RUNS
from llm_users.plugin.ui import pages, results
from llm_users.plugin.ui.swarm import Swarm
from llm_users.reports.folder.files import REPORT
from llm_users.text.safe import printable

Views = dict[tuple[str, str], Callable[..., Any]]
"""By method and path."""


def text(message: str, status: int = 200) -> Response:
    return Response(printable(message) + "\n", status, mimetype="text/plain")


def _refusing(status: int, view: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(view)
    def answer(**parts: str) -> Any:
        try:
            return view(**parts)
        except InputError as error:
            return text(str(error), status)

    return answer


class StoredRuns:
    def __init__(self, swarm: Swarm) -> None:
        self._swarm, self._store = swarm, swarm.store
        self._list = results.RunList(swarm.store)

    def views(self) -> Views:
        return {
            ("GET", "/llm/runs"): self._page,
            ("GET", "/llm/runs/<path:name>/<file>"): _refusing(404, self._file),
            ("GET", "/llm/compare"): _refusing(400, self._compare),
            ("GET", "/llm/trend"): _refusing(400, self._trend),
            ("POST", "/llm/again"): _refusing(404, self._again),
        }

    def _page(self) -> str:
        rows, place = self._list.rows(), self._store.root / self._store.only
        return pages.render_in_slices(
            "runs.html", rows=rows, place=str(place), most=STORED_RUNS, setups=SETUPS
        )

    def _file(self, name: str, file: str) -> Response:
        if file in self._store.files(name):
            answer = send_file(self._store.root.absolute() / name / file, as_attachment=file != REPORT)
        elif file == REPORT:
            answer = Response(results.missing_report(self._store, name), mimetype="text/html")
        else:
            raise InputError("That run has no such file.")
        # A folder may have come from anywhere, so its page gets none of the rights of ours.
        answer.headers["Content-Security-Policy"] = "sandbox allow-scripts allow-modals"
        return answer

    def _compare(self) -> Response:
        names, of_change = set(request.args.getlist("run")), "change" in request.args
        if not 2 <= len(names) <= (2 if of_change else SETUPS):
            raise InputError(f"Choose two runs to test for a change, or 2 to {SETUPS} to see side by side.")
        chosen = sorted(names, key=lambda name: (self._store.read(name).summary.start, name))
        if of_change:
            return self._made_by(["compare", *map(results.as_argument, chosen)])
        return self._made_by(["report", *(str(self._store.root.absolute() / name) for name in chosen)])

    def _trend(self) -> Response:
        label = request.args.get("label")
        names = [row.name for row in self._list.rows() if row.whole and row.label == label][:TREND_RUNS]
        if not names:
            raise InputError("No stored run has that label.", "Choose one from the list of runs.")
        return self._made_by(["report", "--trend", *map(results.as_argument, names)])

    def _made_by(self, words: list[str]) -> Response:
        return Response(results.page_of(words, self._store.root), mimetype="text/html")

    def _again(self) -> Any:
        self._store.folder(name := request.form.get("again", ""))
        self._swarm.take_stored(name)
        return redirect("../#new", 303)
