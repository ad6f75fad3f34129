import hashlib
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from llm_users.config.secrets import HUB_VARIABLES
from llm_users.errors import InputError
from llm_users.workload import hub, load_tokenizer, loading, unpack_tokenizer
from llm_users.workload.words import common_words
from tests.support.tokenizers import CHATML, save, trained
from tests.support.workloads import configure, ids, play

KEY = "hf_madeUpForThisTest"
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    """Serves the folder `repository` as org/open, as org/gated to KEY alone, and as org/mirrored without
    the hub's error codes. Yields the paths asked for.
    """
    asked = []
    save(tmp_path / "repository", template=CHATML)

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            name, file = self.path.split("/")[2], tmp_path / "repository" / self.path.split("/")[-1]
            status, code = 200, ""
            if name not in ("open", "gated", "mirrored"):
                status, code = 401, "RepoNotFound"
            elif name == "gated" and self.headers["Authorization"] != f"Bearer {KEY}":
                status, code = 403 if self.headers["Authorization"] else 401, "GatedRepo"
            elif not file.exists():
                status, code = 404, "EntryNotFound"
            body = b"" if code else file.read_bytes()
            self.send_response(status)
            self.send_header("X-Error-Code", "" if name == "mirrored" else code)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    for variable in (*HUB_VARIABLES, "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN_PATH"):
        monkeypatch.delenv(variable, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "home/hub"))
        # The library reads these once, as it is imported.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "home/token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hub, "REACH_SECONDS", 60)
        loading._named.cache_clear()
        loading._inferred.cache_clear()
        yield asked
        server.shutdown()


def test_a_cached_tokenizer_needs_no_network_and_no_heavy_import(mock_hub):
    assert "<|im_start|>user\nHi" in load_tokenizer(None, "org/open").chat(HELLO)
    mock_hub.clear()
    script = (
        "import sys; from llm_users.workload import load_tokenizer as load; t = load('org/open', None);"
        "print(bool(t.template), {'transformers', 'jinja2'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"
    assert mock_hub == []


@pytest.mark.parametrize("variable", HUB_VARIABLES)
def test_any_spelling_of_the_token_opens_a_gated_tokenizer(variable, monkeypatch):
    monkeypatch.setenv(variable, KEY)
    assert load_tokenizer("org/gated", None).notes == [
        f"Downloaded tokenizer org/gated with the token from {variable}."
    ]


def test_a_gated_tokenizer_gives_one_short_message(monkeypatch):
    with pytest.raises(InputError, match=r"gated; .*/org/gated .* HF_TOKEN\. Or set `tokenizer`"):
        load_tokenizer("org/gated", None)
    monkeypatch.setenv("HUGGINGFACE_API_KEY", "hf_another")
    with pytest.raises(InputError, match="token from HUGGINGFACE_API_KEY has no access") as caught:
        load_tokenizer("org/gated", None)
    assert "hf_another" not in str(caught.value)
    assert len(str(caught.value)) < 350
    inferred = load_tokenizer(None, "org/gated")
    assert not inferred.exact
    assert "it is gated" in inferred.warnings[0]


@pytest.mark.parametrize(
    "model", ["demo:4b", "ensemble", "/models/x.gguf", "org/m:Q4", "~no/one/x", "\0/", None]
)
def test_a_servers_own_name_falls_back_to_words_without_the_hub(model, mock_hub):
    tokenizer = load_tokenizer(None, model)
    assert (tokenizer.name, tokenizer.count("a b\nc"), mock_hub) == ("words", 3, [])
    assert "set `tokenizer`" in tokenizer.warnings[0]
    assert load_tokenizer("words", model).warnings == []


def test_a_named_tokenizer_that_cannot_load_stops_the_run(tmp_path, monkeypatch):
    (tmp_path / "cut.json").write_text('{"model": {')
    (tmp_path / "model.bin").write_bytes(b"GGUF\0")
    reasons = {
        tmp_path / "missing": "no such file",
        tmp_path / "cut.json": "cannot be read",
        tmp_path / "model.bin": "not a tokenizer.json",
        tmp_path: "holds no tokenizer.json",
        "org/misspelt": "does not exist",
    }
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=f"{reason}.*`tokenizer`"):
            load_tokenizer(str(name), None)


def test_offline_mode_asks_nothing(mock_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        load_tokenizer("org/open", None)
    assert mock_hub == []


def test_a_hub_that_never_answers_does_not_hang_the_start(monkeypatch):
    monkeypatch.setattr(hub, "REACH_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        began = time.monotonic()
        assert "cannot be reached" in load_tokenizer(None, "org/open").warnings[0]
    assert time.monotonic() - began < 9


def test_a_slow_tokenizer_is_loaded_once(tmp_path, monkeypatch):
    loads, read = [], loading._definition
    monkeypatch.setattr(loading, "_definition", lambda path: (loads.append(time.sleep(0.1)), read(path))[1])
    with ThreadPoolExecutor(128) as pool:
        loaded = set(pool.map(lambda _: load_tokenizer(str(tmp_path / "repository"), None), range(128)))
    assert len(loads) == len(loaded) == 1


def test_truncation_padding_dropout_and_start_markers_are_not_counted(tmp_path):
    saved = trained("llama")
    saved.enable_truncation(16)
    saved.enable_padding(length=64)
    saved.model.dropout = 0.5
    (tmp_path / "saved.json").write_text(saved.to_str(), encoding="utf-8-sig")
    tokenizer = load_tokenizer(str(tmp_path / "saved.json"), None)
    for tokens in (2, 700):
        (request,) = play(configure(input_tokens=tokens), 1, tokenizer)
        assert tokenizer.count(request.prompt) == len(ids(trained("llama"), request.prompt)) == tokens
    assert tokenizer.count("half \ud83d") == tokenizer.count("half ?")


@pytest.mark.parametrize("name", ["org/open", "org/mirrored"])
def test_older_files_are_converted_and_still_travel(name, tmp_path):
    repository = tmp_path / "repository"
    (repository / "tokenizer.json").unlink()
    (repository / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *common_words()[:100]]
    (repository / "vocab.txt").write_text("\n".join(vocabulary))
    tokenizer = unpack_tokenizer(load_tokenizer(name, None).pack())
    assert (tokenizer.count("Apples about"), tokenizer.special_tokens) == (3, 2)
    assert len(tokenizer.lexicon.words) == 100


def test_templates_render_as_transformers_renders_them(tmp_path):
    from transformers import PreTrainedTokenizerFast

    template = """{{ bos_token }}{{ strftime_now('%Y')[:2] }}
    {% for m in messages %}
        {% if m.role == 'tool' %}{% continue %}{% endif %}
        {% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}
        {% else %}{{ m | tojson }} {{ m | tojson(indent=1) }}{% endif %}
    {% endfor %}
    {% if tools is none and add_generation_prompt %}go {{ pad_token }}{% endif %}\n"""
    messages = [{"role": role, "content": " <é> & 'x' "} for role in ("user", "assistant", "tool", "user")]
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": template}]
    folders = [save(tmp_path / "a", template=template), save(tmp_path / "b", template=named)]
    folders.append(save(tmp_path / "c", template="older"))
    (tmp_path / "c/chat_template.jinja").write_text(template)
    (tmp_path / "c/special_tokens_map.json").write_text(json.dumps({"bos_token": "<|im_end|>"}))
    for folder in folders:
        theirs = PreTrainedTokenizerFast.from_pretrained(folder)
        expected = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert unpack_tokenizer(load_tokenizer(folder, None).pack()).chat(messages) == expected


def test_a_template_cannot_reach_into_python(tmp_path):
    tokenizer = load_tokenizer(save(tmp_path / "t", template="{{ messages.__class__.__name__ }}"), None)
    with pytest.raises(InputError, match="unsafe"):
        tokenizer.chat(HELLO)


@pytest.mark.parametrize(("text", "tokens"), [("你好世界", 4), ("ask GPTに聞く", 5), ("Grüße an alle", 3)])
def test_words_counts_characters_where_a_script_has_no_spaces(text, tokens):
    assert load_tokenizer("words", None).count(text) == tokens
