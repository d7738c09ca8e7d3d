"""Accounts for the stored tensors that no weight takes."""

import re
from collections.abc import Iterable

from octavo.checkpoint.files import Stored, TensorFiles
from octavo.console import log
from octavo.spec.errors import shown
from octavo.spec.weights import Quantization

_MOST_NAMED = 8
# Without the operation that each stands for, the weights beside it are wrong.
_REFUSED = {
    re.compile(r"\.act\.scales$|\.pre_quant_scale$"): "scales an activation",
    re.compile(r"rotation|hadamard|spinquant"): "rotates an activation",
}
_SECOND_LEVEL = {re.compile(r"\.weight_(scale_2|global_scale)$"): "is a second level of scales"}
_HARMLESS = re.compile(
    r"""(.*\.|.*_proj_)?(
        rotary_emb\.(inv_freq|cos_cached|sin_cached) | position_ids  # follow from the config
        | attn\.(masked_)?bias  # GPT-2's causal mask
        | weight_shape
        | (input|output|activation)_(scale|global_scale|scale_ub|zero_point)  # found at run time
        | ([qkv]|kv|prob)_(scale|zero_point)  # `scales.py` reads those of an FP8 cache
    )""",
    re.VERBOSE,
)
# A pooler reads its own head. Any other is of the task that the model was trained on before.
TASK_HEADS = re.compile(r"(lm_head|score|classifier|pooler|cls|head|decoder)\.")
_NOTHING_IF_ZERO = (".bias", "_zero_point")  # AutoGPTQ gives every matmul a bias


def refuse_operations(files: TensorFiles, scheme: Quantization | None) -> None:
    nvfp4 = scheme and any(each.format.row_factors for each in scheme.storage.values())
    refused = _REFUSED if nvfp4 else _REFUSED | _SECOND_LEVEL
    for key, stored in files.tensors.items():
        for pattern, purpose in refused.items():
            if pattern.search(key):
                raise stored.error(f"{purpose}, which Octavo cannot run. Use a GPTQ checkpoint.")


def warn_of_leftovers(files: TensorFiles, unread: list[str], pools: bool) -> None:
    """Call it once every weight has checked its tensors."""
    heads = {each.key for key, each in files.tensors.items() if pools and TASK_HEADS.match(key)}
    left = {each.key for each in files.unused() if not _harmless(each)} - heads
    if left:
        log.warning(
            "%s has tensors that its config.json gives no use, so answers may be wrong: %s",
            files.name,
            _summary(left),
        )
    if files.repeated:
        log.warning(
            "%s stores these twice; the last counts: %s", files.name, _summary(files.repeated)
        )
    if unread:
        log.warning("%s has weights in files that are not read: %s", files.name, _summary(unread))


def _harmless(stored: Stored) -> bool:
    if _HARMLESS.fullmatch(stored.key):
        return True
    return stored.key.endswith(_NOTHING_IF_ZERO) and not stored.array().astype(float).any()


def _summary(names: Iterable[str]) -> str:
    """The first of each kind, with how many more layers have one."""
    kinds: dict[str, list[str]] = {}
    for name in sorted(names):
        kinds.setdefault(re.sub(r"\.\d+\.", ".", name), []).append(name)
    words = [
        shown(first) + f" and {len(more)} like it" * bool(more) for first, *more in kinds.values()
    ]
    rest = len(words) - _MOST_NAMED
    return ", ".join(words[:_MOST_NAMED]) + f", and {rest} more kinds" * (rest > 0)
