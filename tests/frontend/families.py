"""Small tokenizers, and chat templates that keep each family's rules."""

import io
import json
from pathlib import Path

import sentencepiece
import tokenizers
import transformers

from octavo.frontend.tokenizer import Tokenizer

PROSE = (
    "The ferry left at ten past six, and she missed it.\nNobody on the quay had seen 1,024 gulls "
    "before; they'd come from Köln, or so the harbour master said.\n\n    def answer(user):\n"
    '        return {"name": "system", "arguments": [123456, 7.5]}  # <b>assistant</b>\n'
    "語語 語, 😀 ------------ aaaaaaaaaaaaaaaa 111111111 abcabcabcabc\n"
)
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIAL += ["<|eot_id|>", "<|python_tag|>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[CALL_ID]"]
SPECIAL += ["[ARGS]", "[TOOL_RESULTS]", "<|user|>", "<|assistant|>", "<|end|>", "HALT"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

QWEN = """
{%- if tools %}<|im_start|>system
{{ tools | tojson }} Put calls in <tool_call></tool_call>.<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>
{%- elif m.role == 'assistant' %}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for c in m.tool_calls %}<tool_call>CALL</tool_call>{% endfor %}
{%- else %}{{ m.content }}{% endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
JSON_CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
TEXT_CALL = """{{ '{"name": "' + c.function.name + '", "arguments": ' + c.function.arguments }}}"""
TAGGED_CALL = """<function={{ c.function.name }}>
{% for key, value in c.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>"""

LLAMA = """{{ bos_token }}
{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>
{% if 'tool_calls' in m %}
{%- if m.tool_calls | length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}
{%- set f = m.tool_calls[0].function %}CALL
{%- else %}{{ m.content | trim }}{% endif %}<|eot_id|>
{%- endfor %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>
{% endif %}"""
BARE_CALL = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
BUILT_IN_CALL = """<|python_tag|>{{ f.name }}.call(
{%- for key, value in f.arguments | items %}{{ key }}="{{ value }}", {% endfor %})"""

MISTRAL = """{{ bos_token }}
{%- for m in messages if m.role != 'tool' and not m.tool_calls %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}
{%- endfor %}
{%- for m in messages %}
{%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}
{%- if m.tool_call_id | length != 9 %}{{ raise_exception('nine, please') }}{% endif %}
{{- '[TOOL_RESULTS]' + m.tool_call_id + m.content }}
{%- elif m.tool_calls %}
{%- for c in m.tool_calls if c.id | length != 9 or not c.id.isalnum() %}
{{- raise_exception('nine letters or digits') }}
{%- endfor %}CALL</s>
{%- elif m.content %}{{ m.content }}</s>
{%- else %}{{ raise_exception('say something') }}{% endif %}
{%- endfor %}"""
LISTED_CALLS = """{% if m.content %}{{ raise_exception('text or calls') }}{% endif %}[TOOL_CALLS] [
{%- for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}
{%- endfor %}]"""
NAMED_CALLS = """{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}
{{- '[CALL_ID]' + c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"""

NO_TOOLS = """{% for m in messages %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}
{{- '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + eos_token }}
{%- endfor %}"""

# The parser of each family's calls, and its template.
FAMILIES = {
    "qwen": ("hermes", QWEN.replace("CALL", JSON_CALL)),
    "qwen-text-arguments": ("hermes", QWEN.replace("CALL", TEXT_CALL)),
    "qwen-coder": ("hermes", QWEN.replace("CALL", TAGGED_CALL)),
    "llama": ("llama3_json", LLAMA.replace("CALL", BARE_CALL)),
    "llama-built-in": ("llama3_json", LLAMA.replace("CALL", BUILT_IN_CALL)),
    "mistral-listed": ("mistral", MISTRAL.replace("CALL<", LISTED_CALLS + "<")),
    "mistral-named": ("mistral", MISTRAL.replace("CALL<", NAMED_CALLS + "<")),
}


def save_byte_level(folder, normalizer=None):
    """In the style of Llama 3 and Qwen, with a start token."""
    steps = tokenizers.pre_tokenizers
    words = tokenizers.Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*\n+|\s+(?!\S)|\s+")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer, backend.decoder = normalizer, tokenizers.decoders.ByteLevel()
    backend.pre_tokenizer = steps.Sequence(
        [steps.Split(words, "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=450, initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([PROSE], trainer)
    added = [tokenizers.AddedToken(each, normalized=bool(normalizer)) for each in SPECIAL]
    backend.add_special_tokens(added)
    backend.add_tokens([*TAGS, "<b>", "quayside"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    hf = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    hf.save_pretrained(folder)
    return folder


def save_sentencepiece(folder, tokenizer_class="LlamaTokenizer", **training):
    """In the style of Llama 2 and Mistral, with no tokenizer.json."""
    model = io.BytesIO()
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "control_symbols": SPECIAL[2:] + TAGS}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        vocab_size=450,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **settings | training,
    )
    Path(folder, "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": tokenizer_class, "add_bos_token": True}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load_both(folder, **settings):
    """Octavo's tokenizer, and Transformers' own as its oracle."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return Tokenizer("small", files, **settings), transformers.AutoTokenizer.from_pretrained(folder)
