"""Small engines with a folder, and answers to compare bit for bit."""

from support import answer_scores, greedy, load, random_tokens

PROMPT = random_tokens(200)
SMALL = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": "16M", "max_model_len": 400}
SMALL |= {"max_num_batched_tokens": 64, "max_num_seqs": 8, "cpu_threads": 1}


def start(model, folder=None, **flags):
    return load(model, kv_cache_dir=folder, **SMALL | flags)


def ask(llm, prompt=PROMPT, count=4, **extras):
    """The tokens that were hit, and the answer with its logprobs."""
    params = greedy(count, logprobs=0, detokenize=False)
    [output] = llm.generate(prompt, params, use_tqdm=False, **extras)
    [choice] = output.outputs
    return output.num_cached_tokens, (list(choice.token_ids), answer_scores(choice))


def once(model, folder, prompt=PROMPT, **flags):
    with start(model, folder, **flags) as llm:
        return ask(llm, prompt)
