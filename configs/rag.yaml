# Retrieval-augmented generation: long prompts that begin with one of a few shared documents.
#   llm-users simulate &
#   llm-users run configs/rag.yaml
target:
  api: openai-chat
  url: http://localhost:8080

tokenizer: words        # no download, and lengths are estimates; remove it to use the model's own

workload:
  prefix: {tokens: 1024, count: 8}  # eight documents, which a prefix cache can reuse
  input_tokens: {dist: uniform, min: 1200, max: 2400}   # the prefix is part of this
  output_tokens: {dist: choice, values: [64, 256], weights: [3, 1]}

load:
  rate: 4               # requests a second, however slow the server gets
  warmup: 10s           # fills the cache before the measured time
  duration: 60s

slo: {ttft_ms: 2000, e2e_ms: 20s}
