"""Loads a tokenizer through Transformers."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from octavo.frontend.direct import TEMPLATES
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.files import read_json, read_text

FIX = "Pass --tokenizer with one that works, or --skip-tokenizer-init to use token ids."


def load(name: str, files: list[Path]) -> Any:
    # Without this, Transformers advises users to install PyTorch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    kinds = (read_json(file).get("model_type") for file in files if file.name == "config.json")
    # Mistral Small 3.1 was published with a wrong pattern for splitting words.
    settings = {"fix_mistral_regex": True} if "mistral3" in kinds else {}
    with _clean_folder(files) as folder:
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
def _clean_folder(files: list[Path]) -> Iterator[str]:
    """Transformers rejects a byte-order mark, and should see no code. Links take no space."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            Path(folder, TEMPLATES).mkdir()
            for file in files:
                named = file.parent.name == TEMPLATES
                clean = Path(folder, TEMPLATES if named else "", file.name)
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
