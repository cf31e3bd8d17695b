"""Fetch a Hub model's weights, for the commands that need real bytes."""

from pathlib import Path

from planner.checkpoint.headers import open_checkpoint
from planner.checkpoint.listing import INDEX_SUFFIX, list_weights
from planner.config.hub import HubAddress, HubFiles, cached_folder, hub_errors, parse_hub_address
from planner.config.source import CONFIG, SIDECARS
from planner.errors import InputError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "vocab.json",
    "vocab.txt",
    "tiktoken.model",
)


def download_checkpoint(hub_id: str, revision: str | None = None) -> Path:
    """The folder with a model's config, weights and tokenizer. A complete cached copy needs no Hub."""
    address = parse_hub_address(hub_id)
    if address is None:
        raise InputError(f"{hub_id!r:.200} is not a Hub id (OWNER/NAME).")
    address = HubAddress(address.repo_id, revision or address.revision, address.folder, address.file)
    folder = cached_folder(address)
    if folder is not None and _is_complete(folder):
        return folder

    from huggingface_hub import snapshot_download

    files = HubFiles(address)
    weights = list_weights(files, address.file if (address.file or "").endswith(".gguf") else None).names
    small = [
        name for name in files.sizes if name in (CONFIG, *SIDECARS, *TOKENIZER_FILES) or name.endswith(INDEX_SUFFIX)
    ]
    with hub_errors(address):
        # The weights come last, so that a copy with all its weights has the rest too.
        for names in (small, weights):
            paths = [f"{address.folder}/{name}".lstrip("/") for name in names]
            snapshot = snapshot_download(address.repo_id, revision=address.revision, allow_patterns=paths)
    return Path(snapshot) / address.folder


def _is_complete(folder: Path) -> bool:
    try:
        return not open_checkpoint(folder).problems
    except InputError:
        return False
