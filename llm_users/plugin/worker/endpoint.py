"""What one User class sends with: a client for each target, the writer of prompts, and the checks."""

import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import cast

from llm_users.clients import Client
from llm_users.clients.api import Adapter
from llm_users.config import Config, Scenario
from llm_users.config.secrets import as_scenario, credentials
from llm_users.datatypes.conversation import Conversation
from llm_users.datatypes.request import Request
from llm_users.errors import InputError
from llm_users.plugin.messages import MAIN_TARGET, Setup
from llm_users.plugin.scrubbing import scrubber_for
from llm_users.plugin.system import yield_to_loop
from llm_users.workload import Job, Tokenizer, Writer
from llm_users.workload.checks import Checker
from llm_users.workload.corpus import Corpus

_PREPARED_AHEAD = 15


class Endpoint:
    def __init__(self, setup: Setup, tokenizer: Tokenizer, corpora: dict[str, Corpus], scratch: Path) -> None:
        self.config = config = Config.model_validate(setup.config)
        self.writer = Writer(config, tokenizer, yield_to_loop, corpora, self._headers_of)
        self.checker = Checker(config)
        self._prepared: dict[int, tuple[Job, Conversation]] = {}
        self.scrub = scrubber_for(config)
        self.clients: dict[str, Client] = {}
        for name, target in {MAIN_TARGET: config.target, **config.targets}.items():
            if name in setup.ca_texts:
                with tempfile.NamedTemporaryFile("w", dir=scratch, suffix=".pem", delete=False) as file:
                    file.write(setup.ca_texts[name])
                target = target.model_copy(update={"ca_file": file.name})
            self.clients[name] = Client(target, setup.servers[name], tokenizer.count, tokenizer.exact)

    def _headers_of(self, scenario: Scenario) -> dict[str, str] | None:
        if not (scenario.headers or scenario.api_key_env):
            return None
        target = as_scenario(self.config.target_of(scenario), scenario)
        return credentials(target).headers | cast(Adapter, target.description).headers(target)

    def conversation(self, job: Job, queued: Iterable[Job]) -> Conversation:
        """A job's conversation. The next few queued jobs are prepared too, as that is cheaper in a batch."""
        if id(job) not in self._prepared:
            jobs = [job, *islice(queued, _PREPARED_AHEAD)]
            self._prepared = {id(each): (each, self.writer.conversation(each)) for each in jobs}
        return self._prepared.pop(id(job))[1]

    def complete(self, request: Request) -> Request:
        """A request from the user's own code, as it is to be sent."""
        target = self.config.targets.get(request.target) if request.target else self.config.target
        if target is None:
            known = ", ".join(self.config.targets) or "none"
            raise InputError(
                f"the locustfile sends to {request.target!r:.80}, which is not among the config's `targets` "
                f"({known}). Correct the name, or add it there."
            )
        request = self.writer.finish(request)
        if why := target.description.refusal(request):
            raise ValueError(why)
        return request
