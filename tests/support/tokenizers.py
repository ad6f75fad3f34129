"""Tiny tokenizers of each family, trained on the spot so that tests need no hub."""

import json
import random
from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from llm_users.workload.words import common_words

KINDS = ("byte_bpe", "unigram", "llama", "wordpiece", "merging", "bytes", "cyrillic")
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _corpus(kind):
    rng = random.Random(0)
    words = common_words()[:: 20 if kind == "merging" else 5]
    if kind == "cyrillic":
        words = ["".join(rng.choices("бвгджзиклмн", k=4)) for _ in range(80)]
    return [" ".join(rng.choices(words, k=12)) + rng.choice(".,:") for _ in range(300)]


@cache
def _train(kind):
    options = {"vocab_size": 1000, "special_tokens": SPECIAL, "show_progress": False}
    if kind in ("byte_bpe", "bytes", "cyrillic"):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options["vocab_size"] = 1 if kind == "bytes" else 1000
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif kind == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(**options)
    tokenizer.train_from_iterator(_corpus(kind), trainer)
    if kind in ("llama", "merging"):
        # As Llama 2: a space is put before the text, and nothing splits it into words.
        data = json.loads(tokenizer.to_str()) | {"pre_tokenizer": None}
        if kind == "merging":
            vocabulary = data["model"]["vocab"]
            whole = [f"▁{word}" for word in common_words()[::20]]
            for pair in (whole[:2], [whole[5], whole[3]], [whole[7], whole[7]]):
                vocabulary["".join(pair)] = len(vocabulary)
                data["model"]["merges"].append(pair)
        tokenizer = Tokenizer.from_str(json.dumps(data))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def trained(kind):
    """A `tokenizers.Tokenizer`. `llama` and `merging` add a start token."""
    return Tokenizer.from_str(_train(kind))


def save(folder, kind="byte_bpe", template=None):
    """Write a tokenizer's folder, and return its path as a string."""
    folder.mkdir(parents=True, exist_ok=True)
    trained(kind).save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>", "__type": "AddedToken"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return str(folder)
