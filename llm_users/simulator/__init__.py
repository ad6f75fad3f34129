"""A stand-in for TGI, Triton, OpenAI-compatible and Anthropic servers, whose timing is known."""
