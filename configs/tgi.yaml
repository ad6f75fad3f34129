# Text Generation Inference, on its native routes.
#   llm-users run configs/tgi.yaml --url http://my-server:8080
target:
  api: tgi
  url: http://localhost:8080
  # The model, its tokenizer and its length limits are asked of the server.

# tokenizer: HuggingFaceH4/zephyr-7b-beta   # name one where the server's model is a path or is gated

workload:
  input_tokens: {dist: normal, mean: 550, stddev: 150, min: 16, max: 1000}
  output_tokens: 150    # an upper bound: TGI cannot force a reply's length

load:
  users: 16             # each sends a new request when its last one ends
  duration: 60s
