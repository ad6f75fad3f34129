"""Which code answers which HTTP request."""

from llm_users.simulator import openai, prometheus, tgi, triton_http, triton_models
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
        path = triton_http.model_path(exchange.path)
        if path and path.action in triton_http.JOBS:
            return triton_http.JOBS[path.action](exchange, self._settings, path)
        return None

    def _describe(self, exchange: Exchange, posted: bool) -> None:
        """The routes that generate nothing."""
        match posted, exchange.path:
            case False, "/" | "/health" | "/ping" | "/v2/health/live" | "/v2/health/ready":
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
            case False, "/v2":
                exchange.respond_json(triton_models.SERVER)
            case True, "/v2/repository/index":
                exchange.respond_json(triton_models.index(self._settings.echo))
            case _:
                path = triton_http.model_path(exchange.path)
                if posted or not path or path.action not in ("", "config", "ready"):
                    raise Refusal(404, "Not Found")
                triton_http.describe(exchange, path, self._settings)
