"""The locustfile behind `llm-users run`."""

from llm_users import LLMUser


class Model(LLMUser):
    pass
