"""A decoupled Triton model that follows the contract of the vLLM or the TensorRT-LLM backend.

It generates " t0 t1 ...", one word a token, and appends what it did to the file in $STREAM_MODEL_LOG.
The prompt "fail" gets an error after two tokens. The sampling field `wait_for: N` holds the first token
back, for up to a minute, until N requests with the same `seed` have come.
"""

import collections
import heapq
import itertools
import json
import os
import queue
import threading
import time

import numpy as np
import triton_python_backend_utils as triton

FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
TTFT = 0.2
TPOT = 0.15


def value(request, name, default=None):
    tensor = triton.get_input_tensor_by_name(request, name)
    return default if tensor is None else tensor.as_numpy().reshape(-1)[0]


def text(name, content):
    return triton.Tensor(name, np.array([content.encode()], dtype=object))


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]
        self.seen = collections.Counter()
        self.arrivals = queue.SimpleQueue()
        threading.Thread(target=self.pace, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            self.arrivals.put(self.generate(request, request.get_response_sender()))

    def pace(self):
        """Run each generator until it yields the time at which it wants to go on."""
        waiting, order = [], itertools.count()
        while True:
            try:
                timeout = max(waiting[0][0] - time.time(), 0) if waiting else None
                stream = self.arrivals.get(timeout=timeout)
            except queue.Empty:
                stream = heapq.heappop(waiting)[2]
            if due := next(stream, None):
                heapq.heappush(waiting, (due, next(order), stream))

    def generate(self, request, sender):
        began = time.time()
        prompt = value(request, "text_input").decode()
        stream = bool(value(request, "stream", False))
        sampling = json.loads(value(request, "sampling_parameters", "{}"))
        self.seen[seed := sampling.get("seed")] += 1
        while self.seen[seed] < sampling.get("wait_for", 0) and time.time() < began + 60:
            yield time.time() + TPOT
        first = time.time() + TTFT
        if self.name == "vllm":
            wanted = sampling.get("max_tokens", 16)
            echo = not stream and not value(request, "exclude_input_in_output", False)
        else:
            wanted = int(value(request, "max_tokens"))
            echo = not value(request, "exclude_input_in_output", False)
        unsent, sent, outcome = prompt * echo, 0, "ok"
        times = []
        for index in range(wanted):
            yield first + index * TPOT
            if sender.is_cancelled() or (prompt == "fail" and index == 2):
                outcome = "cancelled" if sender.is_cancelled() else "failed"
                sender.send(triton.InferenceResponse(error=triton.TritonError("the engine is dead")), FINAL)
                break
            unsent += f" t{index}"
            last = index == wanted - 1
            if not stream and not last:
                continue
            outputs = [text("text_output", unsent)]
            if value(request, "return_finish_reason"):
                outputs.append(text("finish_reason", "length" if last else "None"))
            for name, count in (("input", len(prompt.split())), ("output", index + 1 - sent)):
                if value(request, f"return_num_{name}_tokens"):
                    outputs.append(triton.Tensor(f"num_{name}_tokens", np.array(count, np.uint32)))
            sent = index + 1
            times.append(time.time())
            # The BLS model is deployed with accumulate_tokens, and ends with an empty response.
            bls = self.name == "tensorrt_llm_bls"
            sender.send(triton.InferenceResponse(outputs), FINAL if last and not bls else 0)
            if not bls:
                unsent = ""
            elif last:
                sender.send(flags=FINAL)
        ended = max(times, default=began)
        entry = {"outcome": outcome, "began": began, "ended": ended, "output_tokens": sent}
        if len(times) > 1:
            entry["tpot_ms"] = (times[-1] - times[0]) / (sent - 1) * 1000
        with open(os.environ["STREAM_MODEL_LOG"], "a") as log:  # noqa: PTH123
            log.write(json.dumps(entry) + "\n")
