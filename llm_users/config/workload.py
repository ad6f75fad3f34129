"""The `workload` section: what is sent."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
    model_validator,
)

from llm_users.config.content import Audio, Batch, Checks, Images, Tools
from llm_users.config.http_values import has_authorization, to_headers, to_variable
from llm_users.config.lengths import Length, Tokens, check_order, longest
from llm_users.config.slo import SLO
from llm_users.config.values import (
    WORD,
    Conflict,
    Count,
    Name,
    NonNegative,
    Params,
    Period,
    Positive,
    Problem,
    Seconds,
    Section,
    Share,
    Switch,
    Text,
    Whole,
)
from llm_users.limits import ATTEMPTS, MODELS, TENANTS


class Prefix(Section):
    """Text that prompts share at their start, as a prefix cache would see in production."""

    tokens: Tokens = Field(description="The length of a prefix. It is part of `input_tokens`.")
    count: Count = Field(default=1, description="How many different prefixes there are.")


class Pause(Section):
    """A pause drawn evenly from a range."""

    min: Seconds = Field(description="The shortest pause.")
    max: Seconds = Field(description="The longest pause.")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        check_order(self.min, self.max)
        return self


ThinkTime = Annotated[
    Annotated[Seconds, Tag("<fixed>")] | Annotated[Pause, Tag("<range>")],
    Discriminator(lambda value: "<range>" if isinstance(value, dict | Pause) else "<fixed>"),
]


class TraceWindow(Section):
    """The part of a trace to play, in the trace's own time from its first row."""

    start: Seconds = Field(default=0.0, description="Earlier rows are passed over.")
    end: Period | None = Field(default=None, description="Rows from this time on are left out.")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise Problem(f"must be after start ({self.start:g} s); it is a time, not a length", "end")
        return self


class Abandon(Section):
    """Requests that the client hangs up on, as people do. They count as `cut_off`."""

    share: Share = Field(description="The share of requests.")
    after: Period = Field(description="The time from a request's start to the hang-up.")


class Retries(Section):
    """[Retries as SDKs make them](production.md#retries). There are none where this is left out."""

    attempts: Annotated[Count, Field(le=ATTEMPTS)] = Field(
        default=3, description="The most for a request, the first one included."
    )
    backoff: Seconds = Field(default=0.5, description="The pause before the first retry. It then doubles.")


class Models(Section):
    """Models or LoRA adapters, of which each conversation draws one."""

    values: list[Name] = Field(min_length=1, max_length=MODELS, description="The most popular comes first.")
    zipf: Annotated[NonNegative, Field(le=10)] = Field(
        default=1.0, description="The one at place n has the weight 1 / n^zipf."
    )


Model = Annotated[
    Annotated[Name, Tag("<one>")] | Annotated[Models, Tag("<several>")],
    Discriminator(lambda value: "<several>" if isinstance(value, dict | list | Models) else "<one>"),
]

IN_PLACE = "In place of the workload's."
_FILE = "`file`, whose prompts are sent as they are"

_FOR_ROWS = ("name", "params", "headers", "api_key_env", "slo")
"""The keys of a scenario that can apply to the rows of a trace."""


def _in_place() -> Any:
    return Field(default=None, description=IN_PLACE)


class Scenario(Section):
    """One kind of request in a mix. It inherits from `workload` and `slo` what its API can use."""

    name: Name = Field(description="Names its rows in Locust's stats, and its figures.")
    weight: Positive = Field(default=1.0, description="How often it is drawn, on any scale.")
    rate: Positive | None = Field(
        default=None, description="Makes it [a tenant](production.md#tenants), with this rate beside `load`."
    )
    users: Count | None = Field(
        default=None, description="Makes it a tenant, with these users beside `load`."
    )
    target: Name | None = Field(default=None, description="A name from `targets`.")
    input_tokens: Length | None = _in_place()
    output_tokens: Length | None = _in_place()
    prefix: Prefix | None = _in_place()
    system: Text | None = _in_place()
    system_tokens: Tokens | None = _in_place()
    turns: Length | None = _in_place()
    think_time: ThinkTime | None = _in_place()
    file: Name | None = _in_place()
    corpus: Name | None = _in_place()
    tools: Tools | None = _in_place()
    images: Images | None = _in_place()
    audio: Audio | None = _in_place()
    batch: Batch | None = _in_place()
    checks: Checks | None = _in_place()
    model: Model | None = Field(
        default=None,
        description="A model or LoRA adapter in place of `target.model`; or several, by falling popularity, "
        "as `{values: [a, b, c], zipf: 1.1}`.",
    )
    headers: Annotated[dict[str, str], BeforeValidator(to_headers)] = Field(
        default={}, description="Laid over `target.headers`."
    )
    api_key_env: Annotated[str, BeforeValidator(to_variable)] | None = Field(
        default=None, description="The environment variable that holds its own key."
    )
    params: Params = Field(default={}, description="Laid over `target.params`.")
    slo: SLO | None = Field(default=None, description="Laid over `slo`.")

    @property
    def is_tenant(self) -> bool:
        """Whether it has a load of its own, and so is no part of the mix."""
        return bool(self.rate or self.users)

    @property
    def models(self) -> list[str]:
        return self.model.values if isinstance(self.model, Models) else [self.model] if self.model else []

    @model_validator(mode="after")
    def _check_load_and_key(self) -> Self:
        if self.rate and self.users:
            raise Conflict("`users`; remove one of them", "rate")
        if self.is_tenant and self.weight != 1:
            raise Conflict("a load of its own, which is not drawn from the mix; remove it", "weight")
        if self.api_key_env and has_authorization(self.headers):
            raise Problem("sets the Authorization header, and so does `headers`; keep one", "api_key_env")
        return self


class Workload(Section):
    """What is sent."""

    input_tokens: Length = Field(
        default=550,
        description="A prompt's length: `prefix` included, special tokens and the chat template not.",
    )
    output_tokens: Length = Field(
        default=150,
        description="The most tokens asked for. With `file`, the recorded reply's where left out.",
    )
    prefix: Prefix | None = Field(default=None, description="Shared prefixes.")
    system: Text | None = Field(default=None, description="A system prompt, sent with every request.")
    system_tokens: Tokens | None = Field(default=None, description="A shared system prompt of this length.")
    tools: Tools | None = Field(default=None, description="Tools in OpenAI's chat form, or their JSON file.")
    images: Images | None = Field(default=None, description="Generated images.")
    audio: Audio | None = Field(default=None, description="Generated sound.")
    batch: Batch | None = Field(default=None, description="Texts to embed, or documents to rerank, at once.")
    checks: Checks | None = Field(default=None, description="What a reply must be.")
    turns: Length = Field(
        default=1,
        description="Requests in a conversation. With `file`, every recorded turn where left out.",
    )
    think_time: ThinkTime = Field(
        default=0.0, description="A user's pause between requests or turns: a time, or `{min, max}`."
    )
    file: Name | None = Field(default=None, description="Your own prompts: text, JSONL, CSV or ShareGPT.")
    corpus: Name | None = Field(
        default=None, description="A text file that prompts are cut from, in place of random words."
    )
    trace: Name | None = Field(
        default=None,
        description="Recorded requests or conversations: a file, or a folder.",
    )
    speed: Positive = Field(
        default=1.0, description="How many times faster than recorded the trace is played."
    )
    block_size: Tokens | None = Field(default=None, description="Tokens for each hash id; else inferred.")
    max_pause: Seconds | None = Field(default=None, description="Caps recorded pauses, after `speed`.")
    window: TraceWindow | None = Field(default=None, description="The part of the trace to play.")
    abandon: Abandon | None = Field(default=None, description="Hang up on some requests.")
    retries: Retries | None = Field(default=None, description="Send a request again after some failures.")
    chat_template: Switch = Field(
        default=False, description="Apply the tokenizer's chat template before sending to a raw-prompt API."
    )
    over_limit: Annotated[Literal["refuse", "clip"], WORD] = Field(
        default="refuse", description="What to do with lengths beyond the limits that the server states."
    )
    salt: Whole | None = Field(
        default=None,
        description="Repeats the prompt text of the run whose summary gives it. New where left out.",
    )
    scenarios: list[Scenario] = Field(default=[], description="A weighted mix of kinds of request.")

    @property
    def tenants(self) -> list[Scenario]:
        return [scenario for scenario in self.scenarios if scenario.is_tenant]

    @property
    def reads_files(self) -> bool:
        return bool(self.file or self.trace or any(scenario.file for scenario in self.scenarios))

    @model_serializer(mode="wrap")
    def _keep_lengths_unset(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A file brings its own lengths, so a default must not come back as if it had been written."""
        from_files = {"input_tokens", "output_tokens", "turns"} if self.reads_files else set()
        unset = from_files - self.model_fields_set
        return {key: value for key, value in dump(self).items() if key not in unset}

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        written = self.model_fields_set
        if self.trace:
            clashes = {
                "input_tokens": "input_tokens" in written,
                "output_tokens": "output_tokens" in written,
                "file": self.file,
                "turns": self.turns != 1,
            }
            for key, given in clashes.items():
                if given:
                    raise Conflict("a trace, whose rows are the requests; remove one", key)
        for key in () if self.trace else ("window", "speed", "block_size", "max_pause"):
            if getattr(self, key) != Workload.model_fields[key].default:
                raise Problem("applies to a trace; add workload.trace, or remove it", key)
        _check_system(self)
        if self.file and "input_tokens" in written:
            raise Conflict(f"{_FILE}; remove one", "input_tokens")
        if self.corpus and (self.file or (self.scenarios and all(each.file for each in self.scenarios))):
            raise Conflict(f"{_FILE}; remove one", "corpus")
        if not (self.scenarios or self.reads_files):
            _check_prefix(self.prefix, self.input_tokens)
        return self

    @model_validator(mode="after")
    def _check_scenarios(self) -> Self:
        if len(self.tenants) > TENANTS:
            raise Problem(f"may have at most {TENANTS} with a rate or users of their own", "scenarios")
        names = set()
        for index, scenario in enumerate(self.scenarios):
            here = ("scenarios", index)
            if scenario.name in names:
                raise Problem("is the name of an earlier scenario; give each its own", *here, "name")
            names.add(scenario.name)
            _check_system(scenario, *here)
            if self.trace and not scenario.is_tenant:
                _check_for_rows(scenario, *here)
            if not (scenario.file or self.file):
                _check_prefix(
                    scenario.prefix or self.prefix, scenario.input_tokens or self.input_tokens, *here
                )
            elif scenario.input_tokens or scenario.corpus:
                key = "input_tokens" if scenario.input_tokens else "corpus"
                raise Conflict(f"{_FILE}; give `file` only to the scenarios that use it", *here, key)
        return self


def _check_for_rows(scenario: Scenario, *here: str | int) -> None:
    for key, field in Scenario.model_fields.items():
        if key not in _FOR_ROWS and getattr(scenario, key) != field.default:
            raise Conflict(
                "a trace, whose rows are the requests; remove it, or give the scenario a `rate` or `users`",
                *here,
                key,
            )


def _check_system(section: Workload | Scenario, *key: str | int) -> None:
    if section.system is not None and section.system_tokens:
        raise Conflict("`system`, which is the text itself; remove one", *key, "system_tokens")


def _check_prefix(prefix: Prefix | None, input_tokens: Length, *key: str | int) -> None:
    if prefix and prefix.tokens > longest(input_tokens):
        raise Problem(
            f"is {prefix.tokens} tokens long, but input_tokens includes it and is at most "
            f"{longest(input_tokens)}; raise input_tokens above {prefix.tokens}",
            *key,
            "prefix",
        )
