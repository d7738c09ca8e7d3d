"""Runs one embedder in its own environment: `python worker.py ENGINE MODEL PRECISION LENGTH`.

Each line of stdin is a job, and gets a line of stdout. Every engine takes texts, truncates them to
LENGTH tokens, and gives the normalized mean of their hidden states. Those that pad sort by length.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


class Octavo:
    def __init__(self, model: str, precision: str, length: int) -> None:
        import octavo

        self._llm = octavo.LLM(model, device="cpu", dtype=precision, max_model_len=length)

    def embed(self, texts: list[str], batch: int) -> Any:
        outputs = self._llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
        return [each.outputs.embedding for each in outputs]


class Vllm:
    def __init__(self, model: str, precision: str, length: int) -> None:
        import vllm

        flags = {"runner": "pooling", "dtype": precision, "max_model_len": length}
        # By default it asks for nearly all of the host's memory, which the others share.
        self._llm = vllm.LLM(model, gpu_memory_utilization=0.25, **flags)
        self._truncation = {"truncation": True, "max_length": length}

    def embed(self, texts: list[str], batch: int) -> Any:
        outputs = self._llm.embed(texts, tokenization_kwargs=self._truncation, use_tqdm=False)
        return [each.outputs.embedding for each in outputs]


class SentenceTransformers:
    def __init__(self, model: str, precision: str, length: int) -> None:
        import sentence_transformers
        import torch

        mixed = precision == "autocast"
        dtype = {"dtype": getattr(torch, "float32" if mixed else precision)}
        self._model = sentence_transformers.SentenceTransformer(
            model, device="cpu", model_kwargs=dtype
        )
        self._model.max_seq_length = length
        self._mode = lambda: torch.autocast("cpu", torch.bfloat16, enabled=mixed)

    def embed(self, texts: list[str], batch: int) -> Any:
        with self._mode():
            return self._model.encode(texts, batch_size=batch, normalize_embeddings=True)


class Exported:
    """A runtime for a traced model, with the `tokenizers` library before it."""

    def __init__(self, model: str, length: int) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(length)

    def batches(self, texts: list[str], size: int) -> Iterator[tuple[Any, dict[str, Any]]]:
        """The numbers of some texts and their inputs, the longest first."""
        tokens = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        lengths = np.array(list(map(len, tokens)))
        for chosen in np.split(np.argsort(-lengths), range(size, len(texts), size)):
            mask = np.arange(lengths[chosen[0]]) < lengths[chosen, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([tokens[each] for each in chosen])
            yield chosen, dict(zip(INPUTS, (ids, mask.astype(np.int64), 0 * ids), strict=True))

    @staticmethod
    def traced(model: str, attention: str) -> tuple[Any, tuple[Any, ...]]:
        """The model with its pooling, and an example of its inputs."""
        import torch
        import transformers

        class Embedder(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = transformers.AutoModel.from_pretrained(
                    model, attn_implementation=attention, dtype=torch.float32
                )

            def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
                hidden = self.model(input_ids, attention_mask, token_type_ids)[0]
                return torch.nn.functional.normalize((hidden * attention_mask[..., None]).sum(1))

        mask = torch.ones(3, 9, dtype=torch.int64).tril(6)  # with padding, or the trace drops it
        return Embedder().eval(), (mask * 7, mask, mask * 0)


class OpenVino(Exported):
    """With a stream for each core, which is its setting for throughput."""

    def __init__(self, model: str, precision: str, length: int) -> None:
        import openvino

        super().__init__(model, length)
        if not (path := Path(model) / "openvino" / "model.xml").exists():
            module, example = self.traced(model, "sdpa")
            converted = openvino.convert_model(module, example_input=example)
            openvino.save_model(converted, path, compress_to_fp16=False)
        settings = {"INFERENCE_PRECISION_HINT": precision, "NUM_STREAMS": _threads()}
        compiled = openvino.Core().compile_model(path, "CPU", settings)
        self._queue = openvino.AsyncInferQueue(compiled, 2 * _threads())

    def embed(self, texts: list[str], batch: int) -> Any:
        vectors: dict[int, Any] = {}

        def keep(request: Any, chosen: Any) -> None:
            vectors.update(zip(chosen, request.get_output_tensor().data.copy(), strict=True))

        self._queue.set_callback(keep)
        for chosen, inputs in self.batches(texts, batch):
            self._queue.start_async(list(inputs.values()), chosen)
        self._queue.wait_all()
        return [vectors[each] for each in range(len(texts))]


class OnnxRuntime(Exported):
    """With its optimizer's fused attention, norms and GELU, and a batch at a time on each core."""

    def __init__(self, model: str, precision: str, length: int) -> None:
        from concurrent.futures import ThreadPoolExecutor

        import onnxruntime

        onnxruntime.disable_telemetry_events()
        super().__init__(model, length)
        if not (path := Path(model) / "onnx" / f"{precision}.onnx").exists():
            self._export(model, path.parent)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options)
        self._pool = ThreadPoolExecutor(_threads())

    def _export(self, model: str, folder: Path) -> None:
        import onnx
        import torch
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        folder.mkdir(exist_ok=True)
        path, axes = str(folder / "float32.onnx"), {0: "batch", 1: "tokens"}
        names = {"input_names": INPUTS, "dynamic_axes": dict.fromkeys(INPUTS, axes)}
        torch.onnx.export(*self.traced(model, "eager"), path, dynamo=False, **names)
        optimized = optimize_model(path, "bert")
        print("Fused:", optimized.get_fused_operator_statistics())
        optimized.save_model_to_file(path)
        types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(path, folder / "int8.onnx", per_channel=True, extra_options=types)

    def embed(self, texts: list[str], batch: int) -> Any:
        run, vectors = self._session.run, {}
        jobs = [(i, self._pool.submit(run, None, x)) for i, x in self.batches(texts, batch)]
        for chosen, job in jobs:
            vectors.update(zip(chosen, job.result()[0], strict=True))
        return [vectors[each] for each in range(len(texts))]


ENGINES = {
    "octavo": Octavo,
    "vllm": Vllm,
    "sentence-transformers": SentenceTransformers,
    "openvino": OpenVino,
    "onnxruntime": OnnxRuntime,
}


def _threads() -> int:
    return int(os.environ["OMP_NUM_THREADS"])


def main(name: str, model: str, precision: str, length: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print their logs
    engine = ENGINES[name](model, precision, int(length))
    for line in sys.stdin:
        texts, batch = json.loads(line)
        began = time.perf_counter()
        vectors = engine.embed(texts, batch)
        seconds = time.perf_counter() - began
        print(json.dumps([seconds, np.asarray(vectors, float).tolist()]), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
