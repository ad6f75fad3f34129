# A Hugging Face Inference Endpoint that runs TGI.
#   export HF_TOKEN=...
#   llm-users run configs/inference-endpoint.yaml --url https://NAME.REGION.aws.endpoints.huggingface.cloud
target:
  api: tgi              # openai-chat for an Endpoint that runs vLLM, SGLang or llama.cpp
  url: https://your-endpoint.us-east-1.aws.endpoints.huggingface.cloud
  # Your Hugging Face token goes to an Endpoint by itself. Behind a domain of your own, add:
  # api_key_env: HF_TOKEN
  ready_timeout: 15m    # an Endpoint that was scaled to zero is waited for, before the clock starts

# An Endpoint may state a folder as its model, so name the tokenizer of the model that you deployed.
tokenizer: HuggingFaceH4/zephyr-7b-beta

workload:
  input_tokens: {dist: normal, mean: 550, stddev: 150, min: 16, max: 1000}
  output_tokens: 150
  chat_template: true   # an instruction-tuned model answers at length only inside its template

load:
  users: 8
  warmup: 10s
  duration: 2m

# cost_per_hour: 1.00   # the Endpoint's price, for the cost of a million tokens
