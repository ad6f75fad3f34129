# A spike, with clients that retry as SDKs do: is the SLO met again within 30 s of its end?
#   llm-users simulate --slots 64 &
#   llm-users run configs/spike.yaml
target:
  api: openai-chat
  url: http://localhost:8080

tokenizer: words # no download, and lengths are estimates; remove it to use the model's own

workload:
  input_tokens: {mean: 550, stddev: 150}
  output_tokens: {mean: 150, stddev: 30}
  retries: {attempts: 3, backoff: 500ms}

load:
  stages:
    - {rate: 10, duration: 1m}
    - {rate: 60, duration: 20s, judge: false} # The SLO may be missed here.
    - {rate: 10, duration: 2m}

slo:
  ttft_ms: 1000
  recovery: 30s
