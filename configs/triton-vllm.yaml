# Triton's vLLM backend, streamed. For TensorRT-LLM: api triton-trtllm, model ensemble or tensorrt_llm_bls.
#   llm-users run configs/triton-vllm.yaml --url grpc://my-server:8001 --set target.model=my-model
target:
  api: triton-vllm
  url: grpc://localhost:8001    # or http://localhost:8000, for generate_stream
  model: vllm                   # the model's folder in Triton's repository
  ignore_eos: true              # every reply runs to output_tokens

# Triton does not say which tokenizer a model has. Name yours, such as Qwen/Qwen2.5-7B-Instruct, for exact lengths.
tokenizer: words

workload:
  input_tokens: {dist: normal, mean: 550, stddev: 150, min: 16, max: 1000}
  output_tokens: 150

load:
  users: 32
  duration: 60s
