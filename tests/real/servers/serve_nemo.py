"""NeMo's own Hugging Face model on Triton, on a CPU: `serve_nemo.py MODEL_FOLDER HTTP_PORT GRPC_PORT`."""

import sys

import torch
from nemo_deploy import DeployPyTriton
from nemo_deploy.llm.hf_deployable import HuggingFaceLLMDeploy

# NeMo moves its inputs to the GPU whatever the device. This is the only change made to it.
torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor

folder, http_port, grpc_port = sys.argv[1:]
server = DeployPyTriton(
    model=HuggingFaceLLMDeploy(hf_model_id_path=folder, device_map="cpu"),
    triton_model_name="hf",
    max_batch_size=8,
    address="127.0.0.1",
    http_port=int(http_port),
    grpc_port=int(grpc_port),
)
server.deploy()
server.run()
server.serve()
