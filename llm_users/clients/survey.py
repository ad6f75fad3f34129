from llm_users.clients.scrubbing import scrubber

__all__ = ["scrubber"]
