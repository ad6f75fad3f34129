# Recorded traffic, played once at its own times. Azure, Mooncake and BurstGPT traces work as they are
# published, and so does the requests.jsonl of an earlier run.
#   llm-users simulate &
#   llm-users run configs/trace.yaml
target:
  api: openai-completions
  url: http://localhost:8080
  ignore_eos: true      # replies run to their recorded lengths

tokenizer: words        # no download, and lengths are estimates; remove it to use the model's own

workload:
  trace: synthetic-trace.csv    # relative to this file; 60 made-up requests in Azure's format
  speed: 2                      # twice as fast as recorded
  # window: {start: 10s, end: 30s}  # in the trace's own time
  over_limit: clip              # shorten a row that is too long for the server, and say so

# With users, a rate or stages under `load`, the trace would give the lengths only.
