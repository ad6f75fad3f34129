"""All that the master checks and loads before any load, outside the measured time."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from llm_users.clients import ServerInfo, check_server
from llm_users.clients.detect import detect_api
from llm_users.clients.inspection import Waiting
from llm_users.config import Config, Target
from llm_users.config.secrets import credentials
from llm_users.errors import InputError
from llm_users.plugin.master.lifecycle import Lifecycle, State
from llm_users.plugin.master.stated_limits import check_stated_limits
from llm_users.plugin.messages import MAIN_TARGET, Setup
from llm_users.plugin.scrubbing import hide_secrets_of
from llm_users.plugin.system import off_loop
from llm_users.workload import Source, Tokenizer, load_tokenizer
from llm_users.workload.checks import read_schemas

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    config: Config
    """Resolved, but without the salt unless the user set it, so that a second run has new text."""
    setups: dict[str, Setup]
    """By User class. The run uses the first one's config."""
    tokenizer: Tokenizer
    source: Source
    salt: int
    warnings: list[str]

    @property
    def servers(self) -> dict[str, ServerInfo]:
        return next(iter(self.setups.values())).servers


def tokenizer_name(target: Target, server: ServerInfo) -> str | None:
    """An `owner/name` is preferred, as it is more likely to be on the hub than a server's alias is."""
    names = [each for each in (server.tokenizer_hint, target.model, server.model) if each]
    return next((each for each in names if "/" in each), next(iter(names), None))


class ServerChecks:
    """Asks each server once, however many User classes send to it."""

    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        self._asked: list[tuple[Target, ServerInfo]] = []
        self._apis: list[tuple[Target, str]] = []
        self._notes: set[str] = set()
        self.warnings: list[str] = []

    def detect(self, name: str, target: Target) -> str:
        if api := next((api for asked, api in self._apis if asked == target), None):
            return api
        with self._asking(name) as prefix:
            api = detect_api(target, self._waiting)
        why = "found from the server" if target.preflight else "assumed, as preflight is off"
        self.note([f"The API is {api} ({why})."], prefix)
        self._apis.append((target, api))
        return api

    def check(self, name: str, target: Target) -> ServerInfo:
        if server := next((server for asked, server in self._asked if asked == target), None):
            return server
        with self._asking(name) as prefix:
            keys = credentials(target)
            self.note(keys.notes, prefix)
            server = check_server(target, self._waiting)
        server.tokenizer_hint = tokenizer_name(target, server)
        self.note(server.notes, prefix)
        self.warnings += [prefix + warning for warning in (*keys.warnings, *server.warnings)]
        self._asked.append((target, server))
        return server

    @contextmanager
    def _asking(self, name: str) -> Iterator[str]:
        """Gives the prefix for what is said of this server, and words errors for it."""
        prefix = f"targets.{name}: " if name else ""
        self._life.enter(State.CHECKING, f"asking {name or 'the server'}")
        try:
            yield prefix
        except InputError as error:
            if not name:
                raise
            moved = error.about_target(name)
            raise InputError(f"{prefix}{moved}", key=moved.key) from None

    def note(self, notes: list[str], prefix: str = "") -> None:
        for note in notes:
            if note not in self._notes:
                self._notes.add(note)
                logger.info("%s%s", prefix, note)

    def _waiting(self, wait: Waiting) -> None:
        self._life.enter(State.WAITING_FOR_SERVER, wait.reason, wait.time)
        logger.info("%s", wait)


def prepare(
    configs: dict[str, Config], uses_workload: bool, life: Lifecycle, checks: ServerChecks
) -> Prepared:
    salt = next(iter(configs.values())).workload.salt
    salt = secrets.randbits(48) if salt is None else salt
    resolved, setups = [], {}
    for user_class, config in configs.items():
        checks.warnings += config.warnings
        targets = {MAIN_TARGET: config.target, **config.targets}
        servers = {name: checks.check(name, target) for name, target in targets.items()}
        # CA files are public, so they are sent to the workers. Client certificates' keys are not sent.
        files = {name: Path(target.ca_file) for name, target in targets.items() if target.ca_file}
        ca_texts = {name: file.read_text("latin-1") for name, file in files.items() if file.is_file()}
        targets = {
            name: t.model_copy(update={"model": t.model or servers[name].model})
            for name, t in targets.items()
        }
        resolved.append(config.model_copy(update={"target": targets.pop(MAIN_TARGET), "targets": targets}))
        sent = read_schemas(resolved[-1])
        sent = sent.model_copy(update={"workload": sent.workload.model_copy(update={"salt": salt})})
        setups[user_class] = Setup(sent.dump_with_secrets(), servers, ca_texts)

    hide_secrets_of(resolved)
    config, servers = resolved[0], next(iter(setups.values())).servers
    checks.warnings += off_loop(lambda: dict.fromkeys(check_stated_limits(config, servers, uses_workload)))
    life.enter(State.CHECKING, "loading the tokenizer")
    tokenizer = off_loop(lambda: load_tokenizer(config.tokenizer, servers[MAIN_TARGET].tokenizer_hint))
    checks.note(tokenizer.notes)
    life.enter(State.CHECKING, "reading the workload")
    limits = {name: (s.max_input_tokens, s.max_total_tokens) for name, s in servers.items() if uses_workload}
    written = next(iter(configs.values()))  # A model that was only found must not replace a trace's own.
    source = off_loop(lambda: Source(written, tokenizer, *limits.pop(MAIN_TARGET, (None, None)), limits))
    next(iter(setups.values())).corpora = source.corpora
    if source.names_models:  # Nor may it when the stored config is run again.
        config = config.model_copy(update={"target": written.target})
    return Prepared(config, setups, tokenizer, source, salt, checks.warnings + list(tokenizer.warnings))
