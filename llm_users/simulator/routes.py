"""Which code answers which HTTP request."""

from llm_users.simulator import openai, prometheus, tgi
from llm_users.simulator.engine import Engine
from llm_users.simulator.http import TEXT, Exchange
from llm_users.simulator.job import Job, Refusal
from llm_users.simulator.words import PrefixCache


class Routes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._settings = engine.settings
        self._cache = PrefixCache()

    def handle(self, exchange: Exchange) -> None:
        posted = exchange.method == "POST"
        if posted and (job := self._job(exchange)):
            self._engine.submit(job)
        elif self._engine.asleep:
            exchange.turn_away(503)
        elif posted and not self._engine.admits(exchange.authorization):
            exchange.turn_away(401)
        else:
            try:
                self._describe(exchange, posted)
            except Refusal as refusal:
                exchange.respond_json({"error": refusal.message}, refusal.status)

    def _job(self, exchange: Exchange) -> Job | None:
        if exchange.path in ("/", "/generate", "/generate_stream"):
            return tgi.Generate(exchange, self._settings)
        if exchange.path in ("/v1/chat/completions", "/v1/completions"):
            return openai.Completion(exchange, self._settings, self._cache)
        return None

    def _describe(self, exchange: Exchange, posted: bool) -> None:
        """The routes that generate nothing."""
        match posted, exchange.path:
            case False, "/" | "/health" | "/ping":
                exchange.respond(200, headers=b"")
            case False, "/info":
                exchange.respond_json(tgi.info(self._settings))
            case False, "/v1/models":
                exchange.respond_json(openai.models(self._settings))
            case False, "/metrics":
                exchange.respond(200, prometheus.render(self._engine), TEXT)
            case True, "/tokenize":
                exchange.respond_json(tgi.tokenize(exchange))
            case True, "/chat_tokenize":
                exchange.respond_json(tgi.chat_tokenize(openai.chat_prompt(exchange)))
            case False, "/generate" | "/generate_stream" | "/v1/chat/completions" | "/v1/completions":
                exchange.respond(405, headers=b"allow: POST\r\n")
            case _:
                raise Refusal(404, "Not Found")
