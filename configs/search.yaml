# The highest rate that meets an SLO, the replicas that a peak needs, and what they cost.
#   llm-users simulate --slots 32 &
#   llm-users search configs/search.yaml
target:
  url: http://localhost:8080

tokenizer: words        # no download, and lengths are estimates; remove it to use the model's own

workload:
  input_tokens: {dist: normal, mean: 550, stddev: 150, min: 16, max: 1000}
  output_tokens: 150

slo:
  ttft_ms: 500
  tpot_ms: 50
  attainment: 99%       # of requests must be within both bounds
  max_error_rate: 1%

search:
  over: rate            # or users
  peak: 40              # the load to plan for

cost_per_hour: 4.50
