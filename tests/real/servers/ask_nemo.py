"""Ask through NeMo's own client: `ask_nemo.py URL OUT.npz KEYWORDS_AS_JSON`. It prints the answer."""

import json
import sys
import types

import numpy as np

# The client needs torch only to be importable, and the real one takes many seconds to import.
sys.modules["torch"] = types.SimpleNamespace(Tensor=type("Tensor", (), {}))
from nemo_deploy.llm import NemoQueryLLMHF  # noqa: E402

url, path, keywords = sys.argv[1:]
answer = NemoQueryLLMHF(url, "hf").query_llm(**json.loads(keywords))
print(answer)
np.savez(
    path, text=answer["choices"][0]["text"], **{k: answer[k] for k in ("logits", "scores") if k in answer}
)
