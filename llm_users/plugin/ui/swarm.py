"""Joins the form to Locust: its start page, its POST /swarm, and changes of load during a run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import gevent
from flask import Response, jsonify, request
from locust.env import Environment
from locust.runners import STATE_RUNNING, STATE_SPAWNING
from werkzeug.datastructures import ImmutableMultiDict, MultiDict

from llm_users.datatypes.untyped import WireObject
from llm_users.errors import InputError, InputErrors
from llm_users.plugin import locust_compat
from llm_users.plugin.llm_user import is_llm_user
from llm_users.plugin.master.control import Master
from llm_users.plugin.master.lifecycle import State, Status
from llm_users.plugin.ui import load_choice, scripts, state
from llm_users.plugin.ui.fields import FIELDS, in_form_words
from llm_users.plugin.ui.form import NAMES, STORED, FilledForm, Form
from llm_users.plugin.ui.load_choice import COMMON
from llm_users.text.wording import plural

AT_REST = ("ready", "stopped")
_POLL, _TRIES = 0.002, 500
_BUSY = "A run is under way. Stop it before you start another."
_FOR_LOCUST = ("user_classes", "shape_class", "profile")
_CUSTOM = ("llm_config", "llm_api", "llm_model", "llm_input_tokens", "llm_output_tokens", "llm_rate")
"""Fields that are also listed as Locust's custom parameters, where scripts and other front ends look."""


class FormView(TypedDict):
    """The start form, as form.js reads it. The first five are those of `FilledForm`."""

    defaults: dict[str, str]
    values: dict[str, str]
    choices: dict[str, dict[str, str]]
    notes: dict[str, str]
    errors: dict[str, str]
    typed: dict[str, str]
    revision: int
    was_behind: bool
    """Whether the form had changed since the revision that the tab last saw."""
    offered: list[str]
    notable: list[str]
    """The offered fields that hold more than a trivial value."""
    refusal: str
    """Why no run can start now; empty if one can."""


class Swarm:
    def __init__(self, environment: Environment, master: Master) -> None:
        assert environment.web_ui
        self._environment, self._master, self._web = environment, master, environment.web_ui
        self._host = environment.host
        self._form = Form(master.settings)
        self.store = self._form.store
        self._running = self._fill({})
        """The form of the latest run, with any change of its load."""
        self._starting = False
        self.starts = 0
        self.started_by = ""
        """The tab that made the latest start; empty for a script."""

    @property
    def revision(self) -> int:
        return self._form.revision

    def _fill(
        self, typed: Mapping[str, str], shape_name: str | None = None, picked: Sequence[Any] = ()
    ) -> FilledForm:
        """`picked` are the classes that are ticked. Without them, it is for those of the latest start."""
        environment, shape = self._environment, self._environment.shape_class
        if shape_name and locust_compat.has_class_picker(self._web):
            shape = (environment.available_shape_classes or {}).get(shape_name)
        choices = (picked, environment.user_classes, (environment.available_user_classes or {}).values())
        classes = next(ours for each in choices if (ours := [*filter(is_llm_user, each)]))
        return self._form.fill(typed, classes, shape)

    def status(self) -> Status:
        """Of the latest start, which is Locust's own where the class picker left our users out."""
        runner = self._environment.runner
        if not runner or any(map(is_llm_user, self._environment.user_classes)):
            return self._master.status()
        if runner.state in (STATE_SPAWNING, STATE_RUNNING):
            return Status(state=State.RUNNING, details=(plural(runner.user_count, "user"), "no LLM user"))
        return Status(state=State.ENDED if self.starts else State.IDLE)

    def stop(self) -> None:
        if self._master.busy:
            self._master.stop()
        elif self._environment.runner and self.status().state is State.RUNNING:
            gevent.spawn(self._environment.runner.stop)

    def explain(self, error: InputError) -> tuple[str, str]:
        """An error of the latest start in the form's words, and its field."""
        return in_form_words(error, FIELDS, self._running.restart)

    def take_stored(self, name: str) -> None:
        self._form.keep({"llm_config": STORED + name})

    def view(self) -> FormView:
        """The form for a tab. The tab posts only its edits: the fields that it sets, and those to `reset`."""
        form, busy = self._form, self.status().state not in (State.IDLE, State.ENDED)
        was_behind = request.form.get("revision", form.revision, type=int) != form.revision
        reset = request.form.get("reset", "").split()
        form.keep(
            {name: text for name, text in form.typed.items() if name not in reset} | _ours(request.form)
        )
        typed, revision, picked = form.typed, form.revision, []
        if locust_compat.has_class_picker(self._web):
            picked = self._classes(request.values.get("picked", "").split())
        filled = self._fill(typed, request.values.get("shape_class"), picked)
        if picked and not any(map(is_llm_user, picked)):
            filled = filled.without_llm_users()
        return {
            "defaults": filled.defaults,
            "values": filled.values,
            "choices": filled.choices,
            "notes": filled.notes,
            "errors": filled.errors,
            "typed": typed,
            "revision": revision,
            "was_behind": was_behind,
            "offered": list(filled.offered),
            "notable": [
                name for name, text in filled.offered.items() if text not in ("", "1", FIELDS[name].empty)
            ],
            "refusal": _BUSY if busy else "",
        }

    def changeable(self) -> dict[str, str]:
        """The fields of the load that can be changed now, with their values."""
        run = self._master.run
        if run is None or self._master.status().state not in state.SENDING:
            return {}
        if run.rate is not None:
            return {"llm_rate": f"{run.rate:.12g}"}
        if run.users is None or run.config.load.stages or run.info.shape or self._master.settings.search:
            return {}
        return {"user_count": str(run.users), "spawn_rate": self._running.values["spawn_rate"]}

    def change_load(self, posted: Mapping[str, str]) -> None:
        """The next run starts with the load that this one was changed to. Raises InputError."""
        if not (now := self.changeable()) or (run := self._master.run) is None:
            raise InputError("Only a plain number of users or a plain rate can be changed, while it is sent.")
        asked = {name: posted.get(name, value).strip() for name, value in now.items()}
        numbers, problems = {}, []
        for name, text in asked.items():
            try:
                numbers[name] = load_choice.read_load(name, text)
            except InputError as error:
                problems.append(error)
        if problems:
            raise InputErrors(problems)
        if "user_count" in numbers:
            self._master.change_users(int(numbers["user_count"]), numbers["spawn_rate"])
        elif numbers["llm_rate"] != run.rate:
            run.set_rate(numbers["llm_rate"])
        self._form.keep(self._form.typed | asked)
        self._running.values |= asked

    def describe_page(self) -> WireObject:
        """Puts the next run's settings among the arguments of Locust's start page."""
        if request.endpoint == locust_compat.INDEX_VIEW:
            filled = self._fill(self._form.typed)
            values, choices = filled.values, filled.choices
            ours = {
                name: {"default_value": values[name], "choices": list(choices.get(name, ())) or None}
                for name in _CUSTOM
            }
            locust_compat.fill_page(self._web, values, ours | self._custom_options(), self.runner_state())
        return {}

    def runner_state(self) -> str:
        """The state to show to Locust's page, which stops polling unless it is `spawning` or `running`."""
        assert self._environment.runner
        own = str(self._environment.runner.state)
        if not self._master.busy and own in AT_REST:
            return own
        starting = self._master.status().state in state.STARTING
        return "spawning" if starting or own == "spawning" else "running"

    def _custom_options(self) -> WireObject:
        options = locust_compat.form_options(self._web)
        return {name: option for name, option in options.items() if not name.startswith("llm_")}

    def post(self) -> Response:
        """Handle POST /swarm ahead of Locust's view, which would set any option and cannot refuse."""
        try:
            if self._starting or self._master.busy or request.form.get("llm_form") == "edit":
                return self._edit(request.form)
            self._starting = True
            try:
                return self._start(request.form)
            finally:
                self._starting = False
        except InputError as error:
            message = str(error)
            if message and "llm_form" in request.form:
                message = " ".join(self.explain(each)[1] for each in error.problems)
            return jsonify(success=False, message=message, host=self._environment.host)

    def _edit(self, posted: Mapping[str, str]) -> Response:
        """A script changes the load by posting again. Any other field that it posts must be unchanged."""
        load = ("user_count", "spawn_rate", "llm_rate")
        others = {name: text for name, text in _ours(posted).items() if name not in load}
        differs = any(text not in ("", self._running.values[name]) for name, text in others.items())
        if differs or posted.get("llm_form") == "start":
            raise InputError(_BUSY)
        if "llm_rate" in self.changeable() and not posted.get("llm_rate"):
            raise InputError("This run's load is a rate. Post llm_rate to change it.")
        self.change_load(posted)
        return jsonify(success=True, message="The load was changed", host=self._environment.host)

    def _start(self, posted: MultiDict[str, str]) -> Response:
        master, environment, typed = self._master, self._environment, _ours(posted)
        self._pick(posted)
        if not any(map(is_llm_user, environment.user_classes)):
            environment.host = typed.get("host") or environment.host
            answer = self._hand_to_locust(posted, COMMON)
            gevent.sleep(_POLL)  # Locust starts its runner in another greenlet.
            self._count_start(posted)
            return answer

        from_page = "llm_form" in posted
        shown = self._fill(self._form.typed)
        filled = self._fill(typed) if from_page else scripts.read_post(typed, self._fill, shown)
        if filled.settings is None:
            raise InputError(" ".join(filled.errors.values()))
        if not from_page:
            self._form.keep({name: filled.values[name] for name in (*typed, "llm_load")})
        master.settings, self._running = filled.settings, filled
        if "spawn_rate" not in typed:  # The config's ramp is a time, whatever the number of users.
            master.settings = replace(master.settings, spawn_rate=self._form.given.spawn_rate)
        # A host that Locust is given replaces that of every User class.
        environment.host = filled.values["host"].split()[0] if filled.new_host else self._host
        for_shape = [name for name in COMMON if name in filled.offered or not from_page]
        answer = self._hand_to_locust(posted, tuple(for_shape) if environment.shape_class else ())
        failed = answer.is_json and answer.get_json()["success"] and not self._load_begins()
        self._count_start(posted)
        if failed:
            if from_page:
                raise InputError("")  # The page gets the cause from /llm/status, and shows it by its field.
            raise master.status().problem or InputError("the start was cancelled.")
        return answer

    def _count_start(self, posted: Mapping[str, str]) -> None:
        self.starts, self.started_by = self.starts + 1, posted.get("llm_tab", "")[:40]

    def _load_begins(self) -> bool:
        """Waits for the checks. Locust starts its runner in another greenlet, and a shape may never do so."""
        master = self._master
        for _ in range(_TRIES):
            gevent.sleep(_POLL)
            if master.busy:
                break
        else:
            return True
        master.wait_for_start()
        while master.busy and not master.status().began:
            gevent.sleep(_POLL)
        return master.status().began

    def _hand_to_locust(self, posted: MultiDict[str, str], common: tuple[str, ...]) -> Response:
        allowed = (*_FOR_LOCUST, *self._custom_options(), *common)
        passed = [(name, value) for name, value in posted.items(multi=True) if name in allowed]
        # Locust insists on these two. Our own load comes from the settings.
        passed += [(name, "1") for name in ("user_count", "spawn_rate") if name not in dict(passed)]
        request.form = ImmutableMultiDict(passed)
        answer: Response = locust_compat.call_swarm_view(self._web)
        return answer

    def _pick(self, posted: MultiDict[str, str]) -> None:
        """Locust applies `--class-picker` only as it starts the test, which is too late for the settings."""
        environment = self._environment
        if locust_compat.has_class_picker(self._web):
            shapes: dict[str, Any] = environment.available_shape_classes or {}
            environment.user_classes = self._classes(posted.getlist("user_classes"))
            environment.shape_class = shapes.get(posted.get("shape_class", ""))

    def _classes(self, ticked: Sequence[str]) -> list[Any]:
        """Locust takes no tick for all."""
        available = self._environment.available_user_classes or {}
        return [available[name] for name in ticked if name in available] or list(available.values())


def _ours(posted: Mapping[str, str]) -> dict[str, str]:
    return {name: posted[name].strip() for name in NAMES if name in posted}
