import pytest

from tests.families.tiny import save_tiny
from tests.verify.models import LLAMA


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A float32 checkpoint that transformers wrote, with a tied head."""
    from transformers import LlamaConfig

    folder = tmp_path_factory.mktemp("llama")
    sizes = {key: value for key, value in LLAMA.items() if isinstance(value, int)}
    save_tiny(folder, LlamaConfig(**sizes, tie_word_embeddings=True))
    (folder / "tokenizer_config.json").write_text("{}")
    return folder
