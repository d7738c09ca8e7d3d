"""What Octavo leaves to Transformers: chat templates, and the tokenizers that it cannot read."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from octavo.frontend.direct import TEMPLATES
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.files import read_json, read_text

FIX = "Pass --tokenizer with one that works, or --skip-tokenizer-init to use token ids."


def _quieten() -> None:
    """Or Transformers advises users to install PyTorch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


@functools.cache
def renderer() -> Callable[..., Any]:
    """Unlike Transformers' tokenizers, it is imported without PyTorch."""
    _quieten()
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def render(source: str, messages: list[Any], variables: Mapping[str, Any]) -> str:
    """Runs a chat template in Jinja's sandbox, and raises whatever it does."""
    if variables.get("continue_final_message") and variables.get("add_generation_prompt"):
        raise ValueError("give continue_final_message or add_generation_prompt, not both")
    # Templates ask whether a field is there.
    chat = [{key: each[key] for key in each if each[key] is not None} for each in messages]
    [text], _ = renderer()([chat], **{**variables, "chat_template": source})
    return str(text)


def load(name: str, files: list[Path], texts: Mapping[Path, str] | None = None) -> Any:
    """`texts` are further files, which are not read again."""
    _quieten()
    kinds = (read_json(file).get("model_type") for file in files if file.name == "config.json")
    # Mistral Small 3.1 was published with a wrong pattern for splitting words.
    settings = {"fix_mistral_regex": True} if "mistral3" in kinds else {}
    with _clean_folder(files, texts or {}) as folder:
        from transformers import AutoTokenizer

        try:
            hf: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **settings)
        except Exception as error:
            problem = first_line(error).replace(folder, name)
            if "tiktoken" in problem:  # Transformers' last guess at the file's format
                problem = "tokenizer.model is not a SentencePiece model"
            raise OctavoError(f"cannot load the tokenizer of {name} ({problem}). {FIX}") from None
    hf.name_or_path = name
    hf("")  # the first call settles the padding, which threads could not share
    return hf


@contextmanager
def _clean_folder(files: list[Path], texts: Mapping[Path, str]) -> Iterator[str]:
    """Transformers rejects a byte-order mark, and should see no code. Links take no space."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            Path(folder, TEMPLATES).mkdir()
            for file in [*files, *texts]:
                named = file.parent.name == TEMPLATES
                clean = Path(folder, TEMPLATES if named else "", file.name)
                if file in texts:
                    clean.write_bytes(texts[file].encode())
                    continue
                text = file.suffix in (".json", ".jinja", ".txt")
                data = read_text(file).encode() if text else None
                if data is None or data == file.read_bytes():
                    clean.symlink_to(file.resolve())
                else:
                    clean.write_bytes(data)
        except OSError as error:
            raise OctavoError(
                f"cannot make a temporary folder for the tokenizer: {error.strerror}. Free some "
                "space, or set TMPDIR to another folder."
            ) from None
        yield folder
