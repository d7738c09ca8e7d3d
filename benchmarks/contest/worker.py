"""Runs one engine in its own environment: `python worker.py ENGINE MODEL_FOLDER SETTINGS`.

Each line of stdin is a job, and gets a line of stdout. Every engine takes and gives token ids, is
greedy, ignores the end token and caches no prefix. Only with `lookup` does it speculate, by so many
tokens.

With two more arguments, `TOKENS FILE`, it only saves its logits at each of those tokens.
"""

import json
import logging
import os
import sys
import time
from typing import Any
from unittest import mock

import numpy

Tokens = list[list[int]]

LONGEST = 8192
CACHE_GIB = 1  # holds every workload, even in float32
NGRAM = 4  # the longest that a peer looks up


class Engine:
    def prepare(self, requests: int, length: int) -> None:
        """What a server would have done before the requests came. It is not timed."""

    def generate(self, prompts: Tokens, count: int, deadline: float) -> Tokens | None:
        """`count` tokens for each prompt, or None if the deadline came first."""
        raise NotImplementedError

    def logits(self, tokens: list[int]) -> numpy.ndarray:
        raise NotImplementedError


class Transformers(Engine):
    """The reference, in float32."""

    def __init__(self, model: str) -> None:
        import transformers

        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")

    def logits(self, tokens: list[int]) -> numpy.ndarray:
        import torch

        with torch.no_grad():
            return self._model(torch.tensor([tokens])).logits[0].numpy()


def shared_options(model: str) -> dict[str, Any]:
    """Octavo takes vLLM's."""
    return {
        "model": model,
        "skip_tokenizer_init": True,
        "max_model_len": LONGEST,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": CACHE_GIB * 2**30,
    }


class Octavo(Engine):
    def __init__(self, model: str, lookup: int = 0, **settings: Any) -> None:
        import octavo

        self._api = octavo
        drafts = {"method": "ngram", "num_speculative_tokens": lookup} if lookup else "none"
        settings |= {"device": "cpu", "speculative_config": drafts}
        self._llm = octavo.LLM(**shared_options(model), **settings)

    def generate(self, prompts: Tokens, count: int, deadline: float) -> Tokens:
        params = self._api.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = self._llm.generate(prompts, params, use_tqdm=False)
        return [list(each.outputs[0].token_ids) for each in outputs]

    def logits(self, tokens: list[int]) -> numpy.ndarray:
        from octavo.accuracy.watching import batches

        engine = self._llm._offline.engine
        steps = batches(engine.plan, tokens, 0)
        return numpy.concatenate([numpy.array(engine.backend.inspect(s).logits) for s in steps])


class Vllm(Engine):
    def __init__(self, model: str, weights: str = "", lookup: int = 0, **settings: Any) -> None:
        import torch
        import vllm

        def load(*args: Any, _load: Any = torch.compiler.load_compiled_function, **kw: Any) -> Any:
            # On a CPU vLLM rejects its own compile cache for want of this hook, and traces anew.
            loaded = _load(*args, **kw)
            vars(loaded._artifacts.compiled_fn).setdefault("finalize_loading", lambda config: None)
            return loaded

        torch.compiler.load_compiled_function = load
        if "qwen3.5" in model:
            self._register_without_vision(vllm)
        if lookup:
            drafts = {"method": "ngram", "num_speculative_tokens": lookup}
            settings["speculative_config"] = drafts | {
                "prompt_lookup_max": NGRAM,
                "prompt_lookup_min": 2,
            }
        options = shared_options(f"{model}/vllm-{weights}" if weights else model)
        self._api, self._llm = vllm, vllm.LLM(**options, **settings)
        self._engine = self._llm.llm_engine

    @staticmethod
    def _register_without_vision(vllm: Any) -> None:
        """Its text model imports image processors, whose torchvision fails beside a CPU torch."""
        for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
            sys.modules[f"transformers.models.{name}"] = mock.MagicMock()
        from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM

        vllm.ModelRegistry.register_model("Qwen3_5ForCausalLM", Qwen3_5ForCausalLM)

    def generate(self, prompts: Tokens, count: int, deadline: float) -> Tokens | None:
        """The loop of `LLM.generate`, which cannot be cut short."""
        kind = self._api.sampling_params.RequestOutputKind.FINAL_ONLY
        params = self._api.SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, output_kind=kind
        )
        names, done = [str(index) for index in range(len(prompts))], {}
        for name, prompt in zip(names, prompts, strict=True):
            self._engine.add_request(name, {"prompt_token_ids": prompt}, params)
        while self._engine.has_unfinished_requests():
            if time.perf_counter() > deadline:
                self._engine.abort_request(names)
                return None
            done |= {each.request_id: each.outputs[0].token_ids for each in self._engine.step()}
        return [list(done[name]) for name in names]

    def logits(self, tokens: list[int]) -> numpy.ndarray:
        """Caught as it scores a prompt, since its outputs hold an object for each logprob."""
        (head,), seen = self._llm.apply_model(lambda model: model.logits_processor), []
        head.register_forward_hook(lambda module, inputs, logits: seen.append(logits.clone()))
        params = self._api.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        self._llm.generate({"prompt_token_ids": [*tokens, 0]}, params)
        return max(seen, key=len)[: len(tokens)].float().numpy()


class OpenVino(Engine):
    def __init__(
        self, model: str, cache: str, batched_tokens: int, weights: str = "fp16", lookup: int = 0
    ) -> None:
        import openvino
        import openvino_genai

        self._api = openvino_genai
        self._tensor = lambda prompt: openvino.Tensor(numpy.array([prompt], numpy.int64))
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = CACHE_GIB, batched_tokens
        scheduler.enable_prefix_caching = False
        scheduler.max_num_seqs = 32  # it keeps a recurrent state for each
        self._drafts = {"num_assistant_tokens": lookup, "max_ngram_size": NGRAM} if lookup else {}
        properties = {"KV_CACHE_PRECISION": cache} | ({"prompt_lookup": True} if lookup else {})
        self._path, self._properties = f"{model}/openvino-{weights}", properties
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            self._path, scheduler, "CPU", properties
        )

    def generate(self, prompts: Tokens, count: int, deadline: float) -> Tokens | None:
        """The loop of the pipeline's `generate`, which cannot be cut short."""
        config = self._api.GenerationConfig(max_new_tokens=count, ignore_eos=True, **self._drafts)
        handles = [
            self._pipeline.add_request(index, self._tensor(prompt), config)
            for index, prompt in enumerate(prompts)
        ]
        late = False
        while self._pipeline.has_non_finished_requests():
            if late := time.perf_counter() > deadline:
                for handle in handles:
                    handle.cancel()
            self._pipeline.step()
        return None if late else [each.read_all()[0].generated_ids for each in handles]

    def logits(self, tokens: list[int]) -> numpy.ndarray:
        """The pipeline gives none, so its runtime runs the same file."""
        import openvino

        model = openvino.compile_model(f"{self._path}/openvino_model.xml", "CPU", self._properties)
        inputs = {
            "input_ids": numpy.array([tokens]),
            "attention_mask": numpy.ones((1, len(tokens)), int),
            "position_ids": numpy.arange(len(tokens))[None],
            "beam_idx": numpy.zeros(1, numpy.int32),
        }
        return model(inputs)["logits"][0]


class LlamaCpp(Engine):
    """The C API, with all sequences in each batch as in llama.cpp's server. The Python package's
    own class would decode one sequence at a time."""

    _BATCH = 2048

    def __init__(self, model: str, weights: str, flash_attention: bool, lookup: int = 0) -> None:
        import llama_cpp as api

        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)  # or it logs every graph
        api.llama_backend_init()
        self._api, self._flash, self._lookup = api, flash_attention, lookup
        path = f"{model}/{weights}.gguf".encode()
        self._model = api.llama_model_load_from_file(path, api.llama_model_default_params())
        if not self._model:
            raise RuntimeError("llama.cpp cannot load the model")
        self._vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._batch, self._context = api.llama_batch_init(self._BATCH, 0, 1), None
        self._room = 0, 0  # the context's sequences, and their length

    def prepare(self, requests: int, length: int) -> None:
        """A context that fits is kept, since its buffers have been touched."""
        api, params = self._api, self._api.llama_context_default_params()
        if requests == self._room[0] and length <= self._room[1]:
            api.llama_memory_clear(api.llama_get_memory(self._context), False)
            return
        if self._context:
            api.llama_free(self._context)
        self._room = requests, -(-length // 256) * 256
        params.n_seq_max, params.n_ctx = requests, requests * self._room[1]
        params.n_batch, params.flash_attn_type = self._BATCH, int(self._flash)
        params.n_threads = params.n_threads_batch = int(os.environ["OMP_NUM_THREADS"])
        params.kv_unified = False  # or each sequence would attend, masked, to the others' tokens
        self._context = api.llama_init_from_model(self._model, params)
        if not self._context:
            raise RuntimeError("llama.cpp cannot make a context")

    def generate(self, prompts: Tokens, count: int, deadline: float) -> Tokens | None:
        if self._lookup:
            return [self._speculate(prompt, count) for prompt in prompts]
        outputs: Tokens = [[] for _ in prompts]
        rows = [(s, at, token) for s, each in enumerate(prompts) for at, token in enumerate(each)]
        for step in range(count):
            ends = [len(prompt) - 1 + step for prompt in prompts]
            for first in range(0, len(rows), self._BATCH):
                if time.perf_counter() > deadline:
                    return None
                self._decode(rows[first : first + self._BATCH], ends, outputs)
            rows = [(s, end + 1, outputs[s][-1]) for s, end in enumerate(ends)]
        return outputs

    def logits(self, tokens: list[int]) -> numpy.ndarray:
        self.prepare(1, len(tokens))
        self._decode([(0, at, token) for at, token in enumerate(tokens)], [0], [[]])
        return numpy.stack([self._logits_at(row) for row in range(len(tokens))])

    def _speculate(self, prompt: list[int], count: int) -> list[int]:
        """With the package's own lookup."""
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        look_up = LlamaPromptLookupDecoding(NGRAM, self._lookup)
        tokens, computed, end = list(prompt), 0, len(prompt) + count
        while len(tokens) < end:
            self._api.llama_memory_seq_rm(
                self._api.llama_get_memory(self._context), 0, computed, -1
            )
            draft = look_up(numpy.array(tokens, numpy.intc)).tolist()[: end - len(tokens) - 1]
            rows = [(0, at, token) for at, token in enumerate(tokens + draft)][computed:]
            drawn: Tokens = [[]]
            self._decode(rows, [len(tokens) - 1], drawn)
            for token, guess in zip(drawn[0], [*draft, None], strict=True):
                tokens.append(token)
                if token != guess:
                    break
            computed = len(tokens) - 1
        return tokens[len(prompt) :]

    def _decode(self, rows: list[tuple[int, int, int]], ends: list[int], outputs: Tokens) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (sequence, position, token) in enumerate(rows):
            batch.token[row], batch.pos[row] = token, position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            batch.logits[row] = position >= ends[sequence]
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        for row, (sequence, position, _) in enumerate(rows):
            if position >= ends[sequence]:
                outputs[sequence].append(int(self._logits_at(row).argmax()))

    def _logits_at(self, row: int) -> numpy.ndarray:
        logits = self._api.llama_get_logits_ith(self._context, row)
        return numpy.ctypeslib.as_array(logits, [self._vocab])


ENGINES = {
    "octavo": Octavo,
    "vllm": Vllm,
    "openvino": OpenVino,
    "llama.cpp": LlamaCpp,
    "transformers": Transformers,
}


def main(name: str, model: str, settings: str, tokens: str = "", file: str = "") -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print their logs
    engine = ENGINES[name](model, **json.loads(settings))
    if tokens:
        return numpy.save(file, engine.logits(json.loads(tokens)))
    for line in sys.stdin:
        prompts, count, allowed = json.loads(line)
        engine.prepare(len(prompts), len(prompts[0]) + count)
        began = time.perf_counter()
        outputs = engine.generate(prompts, count, began + allowed)
        print(json.dumps([time.perf_counter() - began, outputs]), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
