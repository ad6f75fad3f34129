# vLLM, SGLang, llama.cpp or another OpenAI-compatible server.
#   llm-users run configs/vllm.yaml --url http://my-server:8000
target:
  api: openai-chat      # openai-completions sends the prompt without a chat template
  url: http://localhost:8080    # with or without /v1
  # model: Qwen/Qwen2.5-7B-Instruct     # asked of the server where left out
  # api_key_env: VLLM_API_KEY           # the variable's name, never the key
  ignore_eos: true      # every reply runs to output_tokens; remove it for a server that refuses the field
  params: {temperature: 0.7}

workload:
  input_tokens: {dist: lognormal, mean: 550, stddev: 300, min: 16, max: 3000}
  output_tokens: {dist: uniform, min: 100, max: 200}

load:
  users: 32
  duration: 60s
