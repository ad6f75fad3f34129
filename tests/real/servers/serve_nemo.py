"""NeMo's own Hugging Face model on Triton, on a CPU: `serve_nemo.py MODEL_FOLDER HTTP_PORT GRPC_PORT LOG`.

NeMo states no token counts, so those that the model really took and made are written to LOG.
"""

import json
import sys
from pathlib import Path

import torch
from nemo_deploy import DeployPyTriton
from nemo_deploy.llm.hf_deployable import HuggingFaceLLMDeploy

# NeMo moves its inputs to the GPU whatever the device. This is the only change to what it does.
torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor

folder, http_port, grpc_port, log_file = sys.argv[1:]
deployable = HuggingFaceLLMDeploy(hf_model_id_path=folder, device_map="cpu")
generate = deployable.model.generate


def generate_and_log(**inputs):
    result = generate(**inputs)
    made = getattr(result, "sequences", result)[:, inputs["input_ids"].shape[1] :]
    counts = inputs["attention_mask"].sum(1), (made != deployable.tokenizer.eos_token_id).sum(1)
    with Path(log_file).open("a") as log:
        for taken, new in zip(*counts, strict=True):
            print(json.dumps({"input_tokens": int(taken), "output_tokens": int(new)}), file=log)
    return result


deployable.model.generate = generate_and_log
server = DeployPyTriton(
    model=deployable,
    triton_model_name="hf",
    max_batch_size=8,
    address="127.0.0.1",
    http_port=int(http_port),
    grpc_port=int(grpc_port),
)
server.deploy()
server.run()
server.serve()
