"""Builds a model's tokenizer from its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from render_serve.protocol.errors import SetupError
from render_serve.render.model_files import ModelFiles


@dataclass(frozen=True)
class ModelTokenizer:
    backend: Tokenizer  # The effective pipeline. It is shared between threads: never change it.
    special_tokens: Mapping[str, str]  # Template variables, such as `bos_token`.
    vocab_size: int

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)


def load_tokenizer(files: ModelFiles) -> ModelTokenizer:
    path = files.folder / "tokenizer.json"
    if not path.is_file():
        raise SetupError(f"{files.name} has no tokenizer.json")
    backend = Tokenizer.from_file(str(path))
    backend.no_truncation()
    backend.no_padding()
    special_tokens = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in files.tokenizer_config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    return ModelTokenizer(backend, special_tokens, backend.get_vocab_size())
