"""Reads a Hugging Face model's config.json. It needs no torch, and touches no weights and no code."""

import os
import re
from pathlib import Path
from typing import Any

from planner.errors import InvalidInputError, needing_extra
from planner.files import DOCUMENT_SUFFIXES, read_document

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)(@(?P<revision>[\w./-]+))?")


def read_config(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The config in a file or a folder, or of a hub model such as `openai-community/gpt2` or `owner/name@revision`."""
    path = Path(source).expanduser()
    if os.path.isdir(path):
        path /= "config.json"
    elif not os.path.exists(path):
        path = _download(os.fspath(source))
    config = read_document(path)
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise InvalidInputError(f"{source} is not a transformers config: it has no `model_type`.")
    return config


def _download(source: str) -> Path:
    name = _HUB_NAME.fullmatch(source)
    if not name or source.endswith(DOCUMENT_SUFFIXES):
        raise InvalidInputError(f"There is no file or folder {source}.")
    with needing_extra("hf", f"There is no file or folder {source}, and reading it from the hub"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(name["repository"], "config.json", revision=name["revision"]))
    except Exception as error:
        raise InvalidInputError(
            f"{source} is no file or folder, and the hub gave no config.json for it: {str(error).splitlines()[0]} "
            "Check the name, set HF_TOKEN for a gated model, or give the path of its config.json."
        ) from None
