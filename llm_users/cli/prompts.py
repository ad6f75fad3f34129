"""`llm-users prompts`: what would be sent, without a server."""

import argparse
import json
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from llm_users.cli import command_parser
from llm_users.clients.detect import apis_in_url
from llm_users.clients.media_parts import audio_format, image_url
from llm_users.config import Config, Target, load_config, parse_setting
from llm_users.datatypes.conversation import Conversation, Parallel, Wait
from llm_users.datatypes.messages import Message, media_kind, media_parts, text_of
from llm_users.datatypes.record import Record
from llm_users.datatypes.request import DEFAULT_SCENARIO, Request
from llm_users.errors import Exit, InputError
from llm_users.text.safe import one_line, printable
from llm_users.workload import Job, Source, Tokenizer, Writer, load_tokenizer
from llm_users.workload.layout import SEPARATOR
from llm_users.workload.random_text import RandomText

_SHOWN_CHARACTERS = 600
_SHOWN_LINES = 8
_STAND_INS = ("tgi", "openai-chat", "openai-embeddings", "triton-hf", "triton-vllm")
"""Tried in turn for `api: auto`, until one takes the config."""


def main(argv: list[str]) -> int:
    parser = command_parser("prompts")
    parser.add_argument("file", nargs="?", metavar="FILE", help="the config")
    parser.add_argument("-n", type=_positive, default=5, metavar="N", help="how many requests (default: 5)")
    parser.add_argument("--jsonl", action="store_true", help="whole prompts, one JSON object a line")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of the config"
    )
    args = parser.parse_args(argv)
    settings, errors = dict(map(parse_setting, args.set)), []
    for stand_in in _STAND_INS:
        try:
            config, tokenizer, source = _load(args.file, settings, stand_in)
            break
        except InputError as error:
            errors.append(error)
    else:
        raise errors[1]  # Chat takes the most, so its error is the least likely to be the stand-in's fault.
    for number, row in enumerate(islice(_requests(config, tokenizer, source), args.n), 1):
        print(json.dumps(row) if args.jsonl else _readable(number, row, tokenizer.exact))
    for note in tokenizer.notes:
        print(printable(note), file=sys.stderr)
    for warning in (*tokenizer.warnings, *source.warnings):
        print(f"warning: {printable(warning)}", file=sys.stderr)
    return Exit.OK


def _load(file: str | None, settings: dict[str, Any], stand_in: str) -> tuple[Config, Tokenizer, Source]:
    """No server is asked, so a config need not name one, and `stand_in` takes the place of `api: auto`."""
    defaults, assumed = {"target.url": "http://localhost:8080"}, {}
    batched = {
        each.target or "" for each in load_config(file, settings, defaults).workload.scenarios if each.batch
    }

    def assume(name: str, target: Target) -> str:
        wanted = "openai-embeddings" if name in batched else stand_in
        possible = apis_in_url(target) if target.preflight else ("tgi",)
        assumed[name] = possible[0] if possible and wanted not in possible else wanted
        return assumed[name]

    config = load_config(file, settings, defaults, detect=assume)
    if config.workload.salt is None:
        salted = config.workload.model_copy(update={"salt": secrets.randbits(48)})
        config = config.model_copy(update={"workload": salted})
    tokenizer = load_tokenizer(config.tokenizer, config.target.model)
    source = Source(config, tokenizer)
    if assumed:
        apis = " and ".join(dict.fromkeys(assumed.values()))
        print(f"No server is asked, so these are for {apis}. Set target.api for another.", file=sys.stderr)
    return config, tokenizer, source


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= sys.maxsize:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _requests(config: Config, tokenizer: Tokenizer, source: Source) -> Iterator[dict[str, Any]]:
    writer = Writer(config, tokenizer, corpora=source.corpora)
    params = {each.name: each.params for each in config.workload.scenarios}  # With no secret filled in.
    words = RandomText(tokenizer.lexicon, 0, lambda: None)

    def play(conversation: Conversation, job: Job, agent: str | None) -> Iterator[dict[str, Any]]:
        """Sub-agents are shown one after another."""
        record, pause = None, 0.0
        with suppress(StopIteration):
            while True:
                step, record = conversation.send(record), None
                if isinstance(step, Wait):
                    pause += step.seconds
                elif isinstance(step, Parallel):
                    for number, each in enumerate(step.conversations, 1):
                        yield from play(each, job, f"{agent}.{number}" if agent else str(number))
                else:
                    yield _row(job, step, agent, pause, params.get(job.scenario))
                    record, pause = _stand_in(step, words, job.index), 0.0

    loads = [*[source] * (not config.has_only_tenants), *source.tenants.values()]
    for job in chain.from_iterable(zip(*loads, strict=False)):
        yield from play(writer.conversation(job), job, None)


def _stand_in(request: Request, words: RandomText, index: int) -> Record:
    """A reply of random words of the length asked for, or a call of the first tool."""
    if function := next((tool["function"] for tool in request.tools or () if "function" in tool), None):
        called = {"name": function["name"], "arguments": "{}"}
        return Record(status="ok", start=0, tool_calls=[{"type": "function", "function": called}])
    text = words.span(f"reply {request.turn - 1}", index, request.max_tokens or 0, opens=True)
    return Record(status="ok", start=0, text=text)


def _row(job: Job, request: Request, agent: str | None, pause: float, params: Any) -> dict[str, Any]:
    optional = {
        "messages": request.messages and list(map(_as_openai, request.messages)),
        "texts": request.texts,
        "tools": request.tools,
        "scenario": None if request.scenario == DEFAULT_SCENARIO else request.scenario,
        "target": request.target,
        "conversation": job.index if len(job.turns) > 1 else None,
        "agent": agent,
        "turn": request.turn if len(job.turns) > 1 else None,
        "at": job.at,
        "pause": round(pause, 3) or None,
        "model": request.model,
        "params": params or None,
        "abandon_after": request.abandon_after,
        "probe": request.probe or None,
    }
    return {
        "prompt": request.prompt or SEPARATOR.join(filter(None, map(text_of, request.messages or ()))),
        "input_tokens": request.input_tokens,
        "output_tokens": request.max_tokens,
    } | {key: value for key, value in optional.items() if value is not None}


def _as_openai(said: Message) -> Message:
    """With its media written out, as a prompt file may have them."""
    if not isinstance(parts := said["content"], list):
        return said
    return said | {"content": [_written_out(part) if "media" in part else part for part in parts]}


def _written_out(part: dict[str, Any]) -> dict[str, Any]:
    media = part["media"]
    if media.kind == "image":
        return {"type": "image_url", "image_url": {"url": image_url(part)}}
    audio = {"data": media.base64.decode(), "format": audio_format(media.mime)}
    return {"type": "input_audio", "input_audio": audio}


def _readable(number: int, row: dict[str, Any], exact: bool) -> str:
    prompt, messages, texts = row.pop("prompt"), row.pop("messages", ()), row.pop("texts", ())
    tokens_in, tokens_out = row.pop("input_tokens"), row.pop("output_tokens")
    facts = ["audio in" if tokens_in is None else f"{'' if exact else 'about '}{tokens_in} tokens in"]
    facts += [f"{tokens_out} out"] if tokens_out else [f"{len(texts)} texts"] if texts else []
    if tools := row.pop("tools", None):
        row["tools"] = " ".join(tool.get("function", {}).get("name", tool["type"]) for tool in tools)
    facts += [f"{key} {value}" for key, value in row.items()]
    heading = f"--- {number}: {', '.join(facts)}"
    lines = list(map(_readable_message, messages)) or ([_abridge(prompt)] if prompt else [])
    lines += [f"[text {place}] {_abridge(text)}" for place, text in enumerate(texts, 1)]
    if len(lines) > _SHOWN_LINES + 1:
        lines[2 : 2 - _SHOWN_LINES] = [f"[... {len(lines) - _SHOWN_LINES} more ...]"]
    return printable("\n".join([heading, *lines, ""]))


def _readable_message(said: Message) -> str:
    calls = [call["function"] for call in said.get("tool_calls", ())]
    others = [f"<call {call['name']} {one_line(call['arguments'], 80)}>" for call in calls]
    others += [f"<{media_kind(part)}, {len(str(part)) * 3 // 4000 + 1} kB>" for part in media_parts([said])]
    return " ".join(filter(None, [f"[{said['role']}]", _abridge(text_of(said)), *others]))


def _abridge(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    hidden = len(text) - _SHOWN_CHARACTERS
    return text if hidden < 40 else f"{text[:half]} [... {hidden} more characters ...] {text[-half:]}"
