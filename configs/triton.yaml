# A Hugging Face model that NeMo's HuggingFaceLLMDeploy serves on Triton.
#   llm-users run configs/triton.yaml --url grpc://my-server:8001 --set target.model=my-model
target:
  api: triton-hf
  url: grpc://localhost:8001    # or http://localhost:8000
  model: hf                     # the name that it was deployed under
  params: {top_k: 1, temperature: 1.0}
  # NeMo does not stream, so TTFT, TPOT and ITL are null. This estimates the first two:
  # ttft_probe: 0.1

# Triton does not say which tokenizer a model has. Name yours, such as distilbert/distilgpt2, for exact counts.
tokenizer: words

workload:
  input_tokens: {dist: uniform, min: 64, max: 256}
  output_tokens: 64     # keep it fixed: NeMo gives a whole batch the length of its first request

load:
  users: 8
  duration: 60s
