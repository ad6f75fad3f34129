"""`llm-users llmperf`: the flags of llmperf's token_benchmark_ray.py, turned into a config and run."""

import argparse
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from llm_users.cli import command_parser
from llm_users.errors import Exit, InputError
from llm_users.limits import PROMPT_TOKENS
from llm_users.text.safe import one_line, printable

ROUTER = "https://router.huggingface.co/v1"
RETIRED_SERVERLESS_HOST = "api-inference.huggingface.co"
REQUEST_SECONDS = 600
"""A request's time limit. It is the drain too, as llmperf waits for what is open at its timeout."""

# Each flag's default, its least value and its meaning.
_NUMBERS = {
    "mean-input-tokens": (550, 1, "mean length of a prompt"),
    "stddev-input-tokens": (150, 0, "its standard deviation"),
    "mean-output-tokens": (150, 1, "mean of the tokens asked for"),
    "stddev-output-tokens": (80, 0, "its standard deviation"),
    "num-concurrent-requests": (10, 1, "requests kept open at once"),
    "timeout": (90, 1, "seconds after which no more requests are sent"),
    "max-num-completed-requests": (10, 1, "requests to send, unless the timeout comes first"),
}
_SETTINGS_IN_SUMMARY = (
    "model",
    "mean_input_tokens",
    "stddev_input_tokens",
    "mean_output_tokens",
    "stddev_output_tokens",
    "num_concurrent_requests",
    "additional_sampling_params",
)
_OPENAI_URLS = {
    "anthropic": "https://api.anthropic.com/v1",
    "litellm": "the provider's OpenAI-compatible URL, or a LiteLLM proxy's",
    "sagemaker": "an OpenAI-compatible gateway to the endpoint, such as a LiteLLM proxy",
    "vertexai": "the endpoint's OpenAI-compatible URL, or a LiteLLM proxy's",
}


def main(argv: list[str]) -> int:
    args = _parse(argv)
    if args.print_config:
        from llm_users.config import dump_config, load_config

        print(dump_config(load_config(None, _overrides(args))), end="")
        return Exit.OK

    from llm_users.plugin.launch import launch  # isort: skip  (Locust patches the process, so it goes first)
    from llm_users.config.secrets import HUB_VARIABLES, hub_token

    overrides = _overrides(args)
    if args.llm_api == "huggingface" and overrides["target.url"] == ROUTER and not hub_token():
        raise InputError(
            "Set HUGGINGFACE_API_BASE to your server's URL. Without it the requests go to Hugging Face's "
            f"serverless router, which needs a token in one of {', '.join(HUB_VARIABLES)}."
        )
    out = _own_folder(args)
    try:
        outcome = launch(overrides, out=str(out))
    finally:
        with suppress(OSError):
            if not args.results_dir:
                out.rmdir()  # Only when it is empty, because the run never started.
    if outcome.folder:
        _report(args, outcome.folder, outcome.status)
    return outcome.status


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = command_parser("llmperf")
    parser.allow_abbrev = True  # As in llmperf, so that every old command line works.
    parser.epilog = (
        "The server is named by OPENAI_API_BASE and OPENAI_API_KEY, or by HUGGINGFACE_API_BASE and HF_TOKEN."
    )
    add = parser.add_argument
    add("--model", required=True, help="the model to ask for")
    for flag, (default, _, about) in _NUMBERS.items():
        add(f"--{flag}", type=int, default=default, metavar="N", help=f"{about} (default: {default})")
    add("--additional-sampling-params", default="{}", metavar="JSON", help="more fields for each request")
    add("--results-dir", default="", metavar="DIR", help="for llmperf's two files and our own results")
    add("--llm-api", default="openai", metavar="API", help="openai (default) or huggingface")
    add("--metadata", default="", metavar="K=V,K2=V2", help="added to llmperf's summary")
    add("--tokenizer", metavar="NAME", help="a hub name, a folder or a file (default: the model's)")
    add("--print-config", action="store_true", help="print the config for `llm-users run`, and send nothing")
    args = parser.parse_args(argv)

    for flag, (_, least, _) in _NUMBERS.items():
        value = getattr(args, flag.replace("-", "_"))
        if value < least:
            raise InputError(f"--{flag} is {value}; give {least} or more.")
        if flag.endswith("tokens") and value > PROMPT_TOKENS:
            raise InputError(f"--{flag} is {value}; give at most {PROMPT_TOKENS}.")
    if not args.model.strip():
        raise InputError("--model is empty; give the model's name.")
    args.additional_sampling_params = _sampling_params(args.additional_sampling_params)
    args.metadata = _metadata(args.metadata)
    return args


def _sampling_params(text: str) -> dict[str, Any]:
    fix = """Give a JSON object in single quotes, such as '{"temperature": 0.7}'."""
    try:
        params = json.loads(text.strip() or "{}")
        json.dumps(params, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"--additional-sampling-params is not JSON ({one_line(str(error))}). {fix}"
        ) from None
    if not isinstance(params, dict):
        raise InputError(f"--additional-sampling-params is not an object. {fix}")
    return params


def _metadata(text: str) -> dict[str, str]:
    metadata = {}
    for item in filter(str.strip, text.split(",")):
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise InputError(f"--metadata has {item!r}, which is not KEY=VALUE. Write it as name=foo,bar=1.")
        metadata[key] = value
    return metadata


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The config that the flags and the environment stand for, by dotted key."""
    server = _server(args.llm_api)
    params = dict(args.additional_sampling_params)
    output_tokens = _length(args.mean_output_tokens, args.stddev_output_tokens)
    for name in ("max_tokens", "max_new_tokens") if args.llm_api == "huggingface" else ("max_tokens",):
        if params.get(name) is not None:
            output_tokens = params.pop(name)
            if type(output_tokens) is not int or not 1 <= output_tokens <= PROMPT_TOKENS:
                raise InputError(
                    f"{name} in --additional-sampling-params must be a whole number, 1 to {PROMPT_TOKENS}."
                )
    return server | {
        "target.model": args.model,
        "target.params": params,
        "target.timeout": REQUEST_SECONDS,
        "tokenizer": args.tokenizer,
        "workload.input_tokens": _length(args.mean_input_tokens, args.stddev_input_tokens),
        "workload.output_tokens": output_tokens,
        "workload.over_limit": "clip",  # llmperf's lengths have no upper bound, nor a flag for one.
        "load.users": args.num_concurrent_requests,
        "load.requests": args.max_num_completed_requests,
        "load.duration": args.timeout,
        "load.ramp": 0,
        "load.drain": REQUEST_SECONDS,
    }


def _length(mean: int, stddev: int) -> int | dict[str, Any]:
    return {"dist": "normal", "mean": mean, "stddev": stddev} if stddev else mean


def _server(api: str) -> dict[str, Any]:
    if api == "huggingface":
        return _huggingface()
    if api == "openai":
        return _openai()
    if api not in _OPENAI_URLS:
        raise InputError(f"--llm-api {one_line(api)} is not known. Use openai or huggingface.")
    raise InputError(
        f"--llm-api {api} is reached through an OpenAI-compatible URL here. Use --llm-api openai, with "
        f"OPENAI_API_BASE set to {_OPENAI_URLS[api]}, and the key in OPENAI_API_KEY."
    )


def _openai() -> dict[str, Any]:
    url = _base_url("OPENAI_API_BASE")
    if not url:
        raise InputError(
            "OPENAI_API_BASE is not set. Run `export OPENAI_API_BASE=http://localhost:8080/v1` with your "
            "server's URL; for TGI's own API use --llm-api huggingface and HUGGINGFACE_API_BASE."
        )
    has_key = os.environ.get("OPENAI_API_KEY", "").strip()
    return {
        "target.api": "openai-chat",
        "target.url": url,
        "target.api_key_env": "OPENAI_API_KEY" if has_key else None,
        "workload.system": "",  # llmperf sends it, and it replaces a chat template's default system prompt.
    }


def _huggingface() -> dict[str, Any]:
    from llm_users.config.secrets import HUB_VARIABLES, hub_token

    url = _base_url("HUGGINGFACE_API_BASE") or ROUTER
    if urlsplit(url).hostname == RETIRED_SERVERLESS_HOST:
        print(f"note: {RETIRED_SERVERLESS_HOST} is retired; {ROUTER} takes its place.", file=sys.stderr)
        url = ROUTER
    if url.rstrip("/") == ROUTER.removesuffix("/v1"):
        url = ROUTER
    chat = urlsplit(url).path.rstrip("/").endswith(("/v1", "/chat/completions"))
    token = hub_token()
    return {
        "target.api": "openai-chat" if chat else "tgi",
        "target.url": url,
        # Naming the variable sends its token to any host. The saved login goes only to the hub's own.
        "target.api_key_env": token.source if token and token.source in HUB_VARIABLES else None,
        "workload.chat_template": not chat,
    }


def _base_url(variable: str) -> str | None:
    """Checked here, so that a complaint names the variable."""
    from llm_users.config import load_config

    url = os.environ.get(variable, "").strip()
    try:
        return load_config(None, {"target.url": url}).target.url if url else None
    except InputError as error:
        raise InputError(f"{variable} cannot be used: {error}") from None


def _stem(args: argparse.Namespace) -> str:
    from llm_users.reports.exports.llmperf import file_stem

    return file_stem(args.model, args.mean_input_tokens, args.mean_output_tokens)


def _own_folder(args: argparse.Namespace) -> Path:
    """Where our results go: --results-dir itself, or a folder inside it once it holds a run."""
    if not args.results_dir:
        return Path(tempfile.mkdtemp(prefix="llm-users-"))  # llmperf then leaves no file where it is run.
    folder = Path(args.results_dir).expanduser()
    try:
        return folder / _stem(args) if any(folder.iterdir()) else folder
    except FileNotFoundError:
        return folder
    except OSError as error:
        raise InputError(f"--results-dir {folder}: {error.strerror}. Give a folder.") from None


def _report(args: argparse.Namespace, folder: Path, status: int) -> None:
    from llm_users.reports.exports import llmperf
    from llm_users.reports.folder import read_records

    records = [record for batch in read_records(folder) for record in batch]
    if not records:
        return
    entries = llmperf.responses(records, count_template=args.llm_api == "huggingface")
    figures = llmperf.results(entries, llmperf.run_seconds(records))
    lines = [""]
    if args.results_dir:
        stem = _stem(args)
        settings = {name: getattr(args, name) for name in _SETTINGS_IN_SUMMARY}
        files = {
            "summary": llmperf.summary(stem, settings, figures, args.metadata),
            "individual_responses": entries,
        }
        for kind, content in files.items():
            path = Path(args.results_dir, f"{stem}_{kind}.json").expanduser()
            earlier = llmperf.save(path, content)
            lines.append(f"Wrote {path}" + (f"; the earlier one is now {earlier.name}" if earlier else ""))
    ran_to_its_end = status in (Exit.OK, Exit.FELL_SHORT, Exit.UNTRUSTED)
    if ran_to_its_end and len(records) < args.max_num_completed_requests:
        lines.append("Test timed out before all requests could be completed.")
    lines.append(f"Results for token benchmark for {args.model} queried with the {args.llm_api} api.\n")
    print(printable("\n".join([*lines, llmperf.console_text(figures)])))
