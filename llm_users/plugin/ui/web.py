"""Our routes on Locust's web port, and our additions to its own."""

import errno
import socket
from contextlib import suppress
from pathlib import Path

import gevent
from flask import Blueprint, Response, g, jsonify, request, send_file
from locust.env import Environment
from locust.web import WebUI

from llm_users.datatypes.figures import MAIN
from llm_users.errors import InputError
from llm_users.plugin import locust_compat
from llm_users.plugin.llm_user import is_llm_user
from llm_users.plugin.master.control import Master
from llm_users.plugin.master.lifecycle import State
from llm_users.plugin.ui import live, load_choice, pages, results, state
from llm_users.plugin.ui.fields import BOUND_FIELDS, FIELDS
from llm_users.plugin.ui.runs import StoredRuns, Views, text
from llm_users.plugin.ui.swarm import AT_REST, Swarm
from llm_users.reports.exports import prometheus
from llm_users.reports.live import WINDOW

_BUTTONS = {**dict.fromkeys((*state.STARTING, *state.SENDING), "Stop"), State.DRAINING: "Stop now"}


def install(environment: Environment, master: Master) -> None:
    web_ui = environment.web_ui
    assert web_ui and web_ui.app
    _check_port(web_ui.host, web_ui.port)
    pages.compile_all()
    swarm, monitor = Swarm(environment, master), live.Monitor(master)
    web_ui.app.register_blueprint(_Routes(master, swarm, monitor).blueprint(web_ui))
    if locust_compat.has_class_picker(web_ui) or any(map(is_llm_user, environment.user_classes)):
        _extend_locust(web_ui, swarm)
    gevent.spawn(monitor.watch)


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"the web UI's port, {port}, is in use. Choose another with --web-port."
            ) from None


def _extend_locust(web_ui: WebUI, swarm: Swarm) -> None:
    app, post = web_ui.app, web_ui.auth_required_if_enabled(swarm.post)
    assert app
    additions = pages.render(
        "locust.html", fields=FIELDS, bounds=BOUND_FIELDS, main=MAIN, page_names=locust_compat.PAGE_NAMES
    )
    app.context_processor(swarm.describe_page)
    app.before_request(
        lambda: post() if (request.endpoint, request.method) == (locust_compat.SWARM_VIEW, "POST") else None
    )

    @app.before_request
    def settle_state() -> None:
        # A page at rest asks no more, so it must get the last figures.
        if request.endpoint == locust_compat.STATS_VIEW:
            g.llm_state = swarm.runner_state()
            if g.llm_state in AT_REST:
                locust_compat.drop_cached_stats(web_ui)

    @app.after_request
    def extend(response: Response) -> Response:
        if request.endpoint == locust_compat.INDEX_VIEW:
            response.set_data(response.get_data(as_text=True).replace("</body>", additions + "</body>"))
        elif "llm_state" in g and response.is_json:
            return jsonify(response.get_json() | {"state": g.llm_state})
        return response


def _from_another_site() -> bool:
    """Uses headers that a page cannot set. Any origin could read a CSRF token from Locust's pages."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin not in (f"http://{request.host}", f"https://{request.host}")


class _Routes:
    def __init__(self, master: Master, swarm: Swarm, monitor: live.Monitor) -> None:
        self._master, self._swarm, self._monitor = master, swarm, monitor

    def blueprint(self, web_ui: WebUI) -> Blueprint:
        page, monitor = pages.render("live.html", window=WINDOW), self._monitor
        views: Views = StoredRuns(self._swarm).views() | {
            ("GET", "/llm/"): lambda: page,
            ("GET", "/llm/state"): lambda: Response(monitor.state(), mimetype="application/json"),
            ("GET", "/llm/status"): self._status,
            ("GET", "/llm/settings"): self._swarm.view,
            ("GET", "/llm/report.html"): self._report,
            ("GET", "/metrics"): lambda: Response(monitor.metrics(), content_type=prometheus.CONTENT_TYPE),
            ("POST", "/llm/settings"): self._swarm.view,
            ("POST", "/llm/load"): self._load,
            ("POST", "/llm/rate"): self._rate,
            ("POST", "/llm/stop"): self._stop,
        }
        routes = Blueprint("llm_users", __name__, url_prefix=locust_compat.url_prefix(web_ui))
        for number, ((method, path), view) in enumerate(views.items()):
            routes.add_url_rule(path, str(number), web_ui.auth_required_if_enabled(view), methods=[method])

        @routes.before_request
        def refuse_other_sites() -> Response | None:
            acts = request.method == "POST" or request.path.endswith(("/llm/compare", "/llm/trend"))
            return (
                text("Only llm-users' own pages may do this.", 403) if acts and _from_another_site() else None
            )

        @routes.after_request
        def keep_private(response: Response) -> Response:
            # Naming our own origin stops Locust from opening the answer to every other one.
            response.headers["Access-Control-Allow-Origin"] = f"{request.scheme}://{request.host}"
            response.headers["Cache-Control"] = "no-store"
            response.headers["X-Content-Type-Options"] = "nosniff"
            return response

        return routes

    def _status(self) -> Response:
        status = self._swarm.status()
        run = self._master.run if status.began else None
        described = state.describe(status, run)
        problem = status.problem and self._swarm.explain(status.problem)
        return jsonify(
            **described._asdict(),
            state=status.state.name.lower(),
            began=status.began,
            stop=_BUTTONS.get(status.state),
            open_loop=bool(run and run.running and run.users is None),
            problem=problem and {"field": problem[0], "text": problem[1]},
            busy=self._master.busy,
            starts=self._swarm.starts,
            started_by=self._swarm.started_by,
            revision=self._swarm.revision,
            changeable=self._swarm.changeable(),
            outcome=self._monitor.outcome(run) if run else "",
            results=self._results(run.folder.path, run.running) if run else "",
        )

    def _results(self, folder: Path, running: bool) -> str:
        store, files = self._swarm.store, {}
        if (name := store.name_of(folder)) and not running:
            with suppress(InputError):
                files = results.sizes(store, name)
        link = results.link_of(name or "")
        return pages.render("results.html", folder=folder, running=running, files=files, link=link)

    def _report(self) -> Response:
        run = self._master.run
        if run is None:
            return text("There is no report yet: start a run first.", 404)
        saved = run.folder.path.absolute() / "report.html"
        if not run.running and saved.is_file():
            return send_file(saved, as_attachment=True)
        headers = {"Content-Disposition": "attachment; filename=report.html"}
        return Response(live.report_so_far(run), mimetype="text/html", headers=headers)

    def _load(self) -> Response:
        try:
            self._swarm.change_load(request.form)
        except InputError as error:
            return jsonify(errors=dict(map(self._swarm.explain, error.problems)))
        self._monitor.refresh()
        return jsonify(errors={})

    def _rate(self) -> Response:
        if "llm_rate" not in self._swarm.changeable():
            return text("No run with a load.rate is under way.", 409)
        try:
            rate = load_choice.positive(request.form.get("rate", ""), "The rate")
            self._swarm.change_load({"llm_rate": f"{rate:.12g}"})
        except InputError as error:
            return text(str(error), 400)
        self._monitor.refresh()
        return text(f"The rate is now {rate:g} requests/s.")

    def _stop(self) -> Response:
        self._swarm.stop()
        return jsonify(success=True)
