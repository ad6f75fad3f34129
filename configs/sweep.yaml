# A rate sweep. Each stage gets its own figures, and the report draws latency against throughput.
#   llm-users simulate --slots 16 &
#   llm-users run configs/sweep.yaml
target:
  api: tgi
  url: http://localhost:8080

tokenizer: words        # no download, and lengths are estimates; remove it to use the model's own

workload:
  input_tokens: 550
  output_tokens: 150

load:
  warmup: 5s
  stages:
    - {rate: 1, duration: 20s}
    - {rate: 2, duration: 20s}
    - {rate: 4, duration: 20s}
    - {rate: 8, duration: 20s}
    # - {rate: 8, to: 32, duration: 2m}   # a linear ramp

slo: {ttft_ms: 1000, tpot_ms: 60}
