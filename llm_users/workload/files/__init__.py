"""Readers of traces and prompt files. They are lazy, so a file of any size takes the same memory."""

from llm_users.workload.files.conversations import OwnPrompt
from llm_users.workload.files.prompts import PromptReader, read_prompts
from llm_users.workload.files.traces import TraceReader, TraceRow, read_trace

__all__ = ["OwnPrompt", "PromptReader", "TraceReader", "TraceRow", "read_prompts", "read_trace"]
