# People in conversations. Each turn carries the history, with the server's real replies.
#   llm-users simulate &
#   llm-users run configs/chat.yaml
target:
  api: openai-chat
  url: http://localhost:8080

tokenizer: words        # no download, and lengths are estimates; remove it to use the model's own

workload:
  system: You are a patient support agent. Answer in full sentences.
  turns: {min: 2, max: 5}
  input_tokens: {dist: lognormal, mean: 60, stddev: 40, min: 5, max: 300}   # what each turn adds
  output_tokens: {dist: normal, mean: 120, stddev: 40, min: 10, max: 250}
  think_time: {min: 1s, max: 4s}    # reading and typing
  # abandon: {share: 5%, after: 2s} # some people close the tab

load:
  users: 20
  ramp: 5s
  duration: 60s

slo: {ttft_ms: 1000, tpot_ms: 60}
