"""Runs the workload of a config: locust --llm-config configs/tgi.yaml"""

from llm_users import LLMUser


class Model(LLMUser):
    pass
