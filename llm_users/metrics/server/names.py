"""Each server's names for what we read, by the prefix of its metrics. The first server that has one is used.

Names are spelt with `_` for `:`, as some exporters do. `name/value` picks the lines that have a label with
that value. `a + b` adds those of the two that the page has, and `a * b` needs both.
"""


def _mean(ours: str, histogram: str) -> dict[str, str]:
    name, slash, label = histogram.partition("/")
    return {f"{ours}_{part}": f"{name}_{part}{slash}{label}" for part in ("sum", "count")}


COUNTERS = (
    *("requests", "preemptions", "output_tokens", "input_tokens"),
    *("drafts", "draft_tokens", "accepted_tokens"),
    *(f"{name}_{part}" for name in ("ttft", "queue", "prefill") for part in ("sum", "count")),
)
"""The keys of `ServerSample.counters`. The table's other keys are what the parser works these out from."""

_SPECULATION = {
    "drafts": "spec_decode_num_drafts_total",
    "draft_tokens": "spec_decode_num_draft_tokens_total",
    "accepted_tokens": "spec_decode_num_accepted_tokens_total",
}
_LIKE_VLLM = {
    "queue": "num_requests_waiting",
    "batch": "num_requests_running",
    "output_tokens": "generation_tokens_total",
    "input_tokens": "prompt_tokens_total",
    **_mean("ttft", "time_to_first_token_seconds"),
    **_mean("queue", "request_queue_time_seconds"),
    **_mean("prefill", "request_prefill_time_seconds"),
    **_SPECULATION,
}

SERVERS: list[tuple[str, dict[str, str]]] = [
    (
        "vllm_",  # Also Triton's vLLM backend, which has only the TTFT and the tokens.
        {
            **_LIKE_VLLM,
            "cache": "kv_cache_usage_perc",
            "cache_tokens": "cache_config_info/kv_cache_size_tokens",
            "requests": "request_success_total + admission_rejections_total",
            "preemptions": "num_preemptions_total",
            "cached_tokens": "prompt_tokens_cached_total",
        },
    ),
    (
        "vllm_",  # Earlier releases.
        {
            "cache": "gpu_cache_usage_perc",
            "cache_tokens": "cache_config_info/num_gpu_blocks * cache_config_info/block_size",
            "cached_tokens": "prefix_cache_hits_total",
            "cache_queries": "prefix_cache_queries_total",
        },
    ),
    (
        "tgi_",
        {
            "queue": "queue_size",
            "batch": "batch_current_size",
            "cache_tokens": "batch_max_total_tokens",
            "requests": "request_success + request_failure",  # request_count counts a /v1 request twice.
            "output_tokens": "request_generated_tokens_sum",
            "input_tokens": "request_input_length_sum",
            **_mean("queue", "request_queue_duration"),
            **_mean("prefill", "batch_inference_duration/prefill"),
        },
    ),
    (
        "te_",
        {
            "queue": "queue_size",
            "requests": "request_success + request_failure",
            "input_tokens": "request_input_length_sum",
            **_mean("queue", "request_queue_duration"),
        },
    ),
    (
        "llamacpp_",
        {
            "queue": "requests_deferred",
            "batch": "requests_processing",
            "cache": "kv_cache_usage_ratio",
            "output_tokens": "tokens_predicted_total",
            "input_tokens": "prompt_tokens_total + prompt_tokens_cached_total",
            "cached_tokens": "prompt_tokens_cached_total",
            "prefill_sum": "prompt_seconds_total",
            **_SPECULATION,
        },
    ),
    (
        "sglang_",
        {
            "queue": "num_queue_reqs + num_grammar_queue_reqs + num_prefill_bootstrap_queue_reqs"
            " + num_decode_prealloc_queue_reqs + num_decode_transfer_queue_reqs",
            "batch": "num_running_reqs",
            "cache": "token_usage",
            "cache_tokens": "max_total_num_tokens",
            "requests": "num_requests_total",
            "preemptions": "num_retracted_requests_total",
            "output_tokens": "generation_tokens_total",
            "input_tokens": "prompt_tokens_total",
            "cached_tokens": "cached_tokens_total",
            "recent_tokens_per_step": "spec_accept_length",
            "recent_acceptance": "spec_accept_rate",
            **_mean("ttft", "time_to_first_token_seconds"),
            **_mean("queue", "queue_time_seconds"),
            **_mean("prefill", "per_stage_req_latency_seconds/prefill_forward"),
        },
    ),
    (
        "trtllm_",
        {
            **_LIKE_VLLM,
            "cache": "kv_cache_utilization",
            "cache_tokens": "kv_cache_max_blocks * kv_cache_tokens_per_block",
            "requests": "request_success_total + request_error_total",
            "cached_tokens": "prompt_cached_tokens_total",
        },
    ),
    ("", {"queue": "num_requests_waiting", "batch": "num_requests_running", "cache": "gpu_cache_usage_perc"}),
    (
        "dynamo_frontend_",
        {
            "queue": "queued_requests",
            "open": "inflight_requests",
            "cache_tokens": "model_total_kv_blocks * model_kv_cache_block_size",
            "requests": "requests_total",
            "output_tokens": "output_tokens_total",
            "input_tokens": "input_sequence_tokens_sum",
            "cached_tokens": "cached_tokens_sum",
            **_mean("ttft", "time_to_first_token_seconds"),
        },
    ),
    (
        "nv_trt_llm_",
        {
            "queue": "request_metrics/waiting",
            "batch": "request_metrics/scheduled",
            "cache": "kv_cache_block_metrics/fraction",
            "cache_tokens": "kv_cache_block_metrics/max * kv_cache_block_metrics/tokens_per",
            "used_blocks": "kv_cache_block_metrics/used",
            "blocks": "kv_cache_block_metrics/max",
        },
    ),
    (
        "nv_inference_",
        {
            "requests": "request_success + request_failure",
            **_mean("ttft", "first_response_histogram_ms"),
        },
    ),
]
TRITON_SCHEDULER = (
    "nv_inference_",
    {
        "queue": "pending_request_count",
        "queue_sum": "queue_duration_us",
        "queue_count": "request_success",
        "inferences": "count",
        "executions": "exec_count",
    },
)
"""Of no use for a model that streams: its backend takes every request at once, and queues it itself."""

LENGTHS = (
    ("vllm_request_prompt_tokens", "vllm_request_generation_tokens"),
    ("sglang_prompt_tokens_histogram", "sglang_generation_tokens_histogram"),
    ("tgi_request_input_length", "tgi_request_generated_tokens"),
    ("dynamo_frontend_input_sequence_tokens", "dynamo_frontend_output_sequence_tokens"),
)
"""The histograms of the prompts' and the replies' lengths."""

ENERGY = {
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": 1e-3,
    "gpu_energy_consumed": 1e-6,
    "nv_energy_consumption": 1.0,
}
"""DCGM's, AMD's and Triton's, with the joules in their unit. These names and the next may have any prefix."""
POWER = ("DCGM_FI_DEV_POWER_USAGE", "gpu_package_power", "gpu_average_package_power", "gpu_power_usage")
