# Two tenants of one server: chat, and a batch job that sends 2 requests a second whatever the chat does.
#   llm-users simulate --slots 64 &
#   llm-users run configs/tenants.yaml
#   llm-users search configs/tenants.yaml   (how much chat fits beside the job?)
target:
  api: openai-chat
  url: http://localhost:8080

tokenizer: words # no download, and lengths are estimates; remove it to use the model's own

workload:
  scenarios:
    - name: chat # It has no load of its own, so it follows `load` or the search.
      input_tokens: {dist: lognormal, mean: 500, stddev: 300, max: 2000}
      output_tokens: {mean: 150, stddev: 30}
      headers: {X-Team: chat}
    - name: batch
      rate: 2
      input_tokens: 3000
      output_tokens: 300
      headers: {X-Team: batch}
      # api_key_env: BATCH_KEY
      slo: {ttft_ms: 30s}

load:
  rate: 5
  duration: 1m

slo:
  ttft_ms: 800
