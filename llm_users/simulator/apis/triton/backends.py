"""What NeMo, vLLM and TensorRT-LLM do with a request on Triton, whichever way it came."""

from abc import abstractmethod
from collections.abc import Callable

import msgspec

from llm_users.datatypes.untyped import WireObject
from llm_users.simulator import words
from llm_users.simulator.apis.triton import models
from llm_users.simulator.apis.triton.models import ModelSpec
from llm_users.simulator.apis.triton.tensors import Tensor
from llm_users.simulator.inference import MODEL_FAILED, Inference
from llm_users.simulator.net.channel import Refusal

NEMO_LENGTH = 256
NEMO_BATCH_ERROR = "Received output tensors with different batch sizes"
VLLM_LENGTH = 16
# The backend turns bad sampling parameters into None, and then fails on that.
VLLM_BAD_PARAMETERS = "Error generating stream: 'NoneType' object has no attribute 'lora_name'"


class _Sampling(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's sampling parameters."""

    max_tokens: int | None = VLLM_LENGTH
    stop: str | list[str] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    min_tokens: int = 0
    n: int = 1
    best_of: int | None = None
    seed: int | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    lora_name: str | None = None


class TritonInference(Inference):
    api = "triton"
    spec: ModelSpec

    @abstractmethod
    def encode(self, outputs: list[Tensor]) -> bytes:
        """A response that is not the last."""

    @abstractmethod
    def send(self, response: bytes) -> None: ...

    @abstractmethod
    def send_last(self, outputs: list[Tensor]) -> None: ...

    @abstractmethod
    def send_error(self, status: int, message: str) -> None: ...

    def choose(self, name: str, version: str) -> None:
        self.model = name
        self.spec = models.find(name, version, self.options.echo)
        self.api = self.spec.api

    def accept(self, tensors: list[Tensor], parameters: WireObject, wanted: list[str]) -> None:
        """Take in a request that the transport has decoded."""
        self.spec.check(tensors)
        if unknown := set(wanted) - self.spec.outputs.keys():
            raise Refusal(400, f"unexpected inference output '{min(unknown)}' for model '{self.model}'")
        self._wanted = wanted
        inputs = {tensor.name: tensor.values for tensor in tensors}
        self._prompts = inputs.pop("prompts" if self.api == "triton-hf" else "text_input")
        self.prompt = self._prompts[0]
        self.input_tokens = sum(len(prompt.split()) for prompt in self._prompts)
        self.params = {
            name: values if name.endswith("_words") else values[0] for name, values in inputs.items()
        }
        self.streams = self.params.get("stream", False)
        self._accumulates = "accumulate_tokens" in self.spec.parameters
        self._event: Callable[[int], bytes] | None = None
        if self.api == "triton-hf":
            self._read_nemo()
            return
        if len(self._prompts) > 1:
            raise Refusal(400, f"the simulated '{self.model}' takes one prompt in a request")
        if self.api == "triton-vllm":
            self._read_vllm(parameters)
        else:
            self._echoes = not self.params.get("exclude_input_in_output")
            self.plan(self.params["max_tokens"], self.params.get("stop_words"))
        if self.length < 1 or not self.prompt:
            raise Refusal(MODEL_FAILED, "The prompt cannot be empty, and max_tokens must be at least 1.")
        self.check_context(MODEL_FAILED)

    def _read_nemo(self) -> None:
        self.prompts = len(self._prompts)
        self.batch_limit = self.spec.max_batch_size
        self._echoes = self.options.echo
        self.length = self.requested_tokens = self.params.get("max_length", NEMO_LENGTH)
        sizes = [len(prompt.split()) for prompt in self._prompts]
        if self.length < 1:
            self.model_error = f"`max_new_tokens` must be greater than 0, but is {self.length}."
        elif not all(self._prompts):
            self.model_error = "cannot reshape tensor of 0 elements"
        elif max(sizes) > min(self.options.max_input_tokens, self.options.max_total_tokens - self.length):
            self.model_error = "index out of range in self"

    def _read_vllm(self, parameters: WireObject) -> None:
        excludes = self.params.get("exclude_input_in_output", self.streams)
        if self.streams and not excludes:
            raise Refusal(MODEL_FAILED, "When streaming, `exclude_input_in_output` = False is not allowed.")
        self._echoes = not excludes
        try:
            if "sampling_parameters" in self.params:
                parameters = msgspec.json.decode(self.params["sampling_parameters"])
            self.params["sampling_parameters"] = parameters
            sampling = msgspec.convert(parameters, _Sampling, strict=False)
        except (msgspec.DecodeError, RecursionError):
            raise Refusal(MODEL_FAILED, VLLM_BAD_PARAMETERS) from None
        self.plan(sampling.max_tokens, sampling.stop)

    def start_batch(self, batch: list[Inference]) -> None:
        """NeMo runs a whole batch with its first request's length, and one bad prompt spoils it."""
        if any(request.model_error for request in batch):
            self.length = 1
            if sum(request.prompts for request in batch) > 1:
                for request in batch:
                    request.model_error, request.model_error_status = NEMO_BATCH_ERROR, 500
        for request in batch:
            request.length = self.length

    def token(self, index: int) -> None:
        if self._accumulates or (not index and (self._echoes or self.code)):
            self.send(self.encode(self._outputs(self._piece(index))))
        else:
            self._event = self._event or words.template(self.encode(self._outputs(words.PLACEHOLDER)))
            self.send(self._event(index))

    def finish(self) -> None:
        if self.api == "triton-hf":
            self.send_last(self._nemo_outputs())
        elif self.streams:
            self.send_last(self._outputs(self._piece(self.length - 1), last=True))
        else:
            self.send_last(self._outputs(self._so_far(self.prompt, self.length), last=True))

    def fail(self, status: int, message: str) -> None:
        if status == 429:
            self.send_error(503, "Exceeds maximum queue size")
        elif status == MODEL_FAILED and self.api == "triton-hf":
            sentences = [f"An error occurred: {message}"] * self.prompts
            self.send_last([Tensor("sentences", "BYTES", [self.prompts, 1], sentences)])
        else:
            self.send_error(status, message)

    def _so_far(self, prompt: str, count: int) -> str:
        return (prompt if self._echoes else "") + self.text(count)

    def _piece(self, index: int) -> str:
        return self._so_far(self.prompt, index + 1) if self._accumulates or not index else words.word(index)

    def _outputs(self, text: str, last: bool = False) -> list[Tensor]:
        outputs = [Tensor("text_output", "BYTES", [1], [text])]
        if self.params.get("return_finish_reason"):
            reason = "length" if self.finish_reason == "length" else "stop"
            outputs.append(Tensor("finish_reason", "BYTES", [1], [reason if last else "None"]))
        if self.params.get("return_num_input_tokens"):
            outputs.append(Tensor("num_input_tokens", "UINT32", [], [self.input_tokens]))
        if self.params.get("return_num_output_tokens"):
            outputs.append(Tensor("num_output_tokens", "UINT32", [1], [1 if self.streams else self.length]))
        return self._asked_for(outputs)

    def _nemo_outputs(self) -> list[Tensor]:
        sentences = [self._so_far(prompt, self.length) for prompt in self._prompts]
        outputs = [Tensor("sentences", "BYTES", [self.prompts, 1], sentences)]
        vocabulary = len(words.WORDS)
        for name in ("logits", "scores"):
            if self.params.get(f"output_{name}"):
                # Each step's highest value is at the word that was chosen.
                values = [-4.0] * (self.length * vocabulary)
                for step in range(self.length):
                    values[step * vocabulary + step % vocabulary] = 4.0
                outputs.append(
                    Tensor(name, "FP32", [self.prompts, self.length, vocabulary], values * self.prompts)
                )
        return self._asked_for(outputs)

    def _asked_for(self, outputs: list[Tensor]) -> list[Tensor]:
        return [tensor for tensor in outputs if not self._wanted or tensor.name in self._wanted]
