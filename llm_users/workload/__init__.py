"""What is sent. The master's Source draws small Jobs, and a worker's Writer turns them into Requests."""

from llm_users.workload.arrivals import arrival_times
from llm_users.workload.job import Job, Turn
from llm_users.workload.loading import load_tokenizer
from llm_users.workload.source import Source
from llm_users.workload.tokenizer import Tokenizer, share_with_forks, unpack_tokenizer
from llm_users.workload.writer import Writer

__all__ = [
    "Job",
    "Source",
    "Tokenizer",
    "Turn",
    "Writer",
    "arrival_times",
    "load_tokenizer",
    "share_with_forks",
    "unpack_tokenizer",
]
