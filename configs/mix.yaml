# Several kinds of request on one server, each with its own rows, figures and SLO.
#   llm-users simulate &
#   llm-users run configs/mix.yaml
target:
  api: openai-chat
  url: http://localhost:8080

tokenizer: words        # no download, and lengths are estimates; remove it to use the model's own

workload:
  scenarios:
    - name: chat
      weight: 6
      input_tokens: {histogram: {10-99: 60, 100-499: 30, 500-1500: 10}}
      output_tokens: {mean: 150, stddev: 50, max: 400}
      slo: {ttft_ms: 1000, tpot_ms: 60}
    - name: summarise
      weight: 1
      input_tokens: {min: 1500, max: 3000}
      output_tokens: 200
      slo: {e2e_ms: 30s}
    - name: classify
      weight: 3
      input_tokens: 200
      output_tokens: 4
      params: {temperature: 0}
      # model: my-lora-adapter
      slo: {e2e_ms: 1500}

load:
  rate: 5
  arrivals: gamma
  burstiness: 0.5       # burstier than Poisson, which is 1
  duration: 60s
