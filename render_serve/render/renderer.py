"""The one renderer, from which every route, count and process gets its token IDs."""

import datetime
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Self

import numpy as np

from render_serve.protocol.conversation import Conversation, Json, Notice, Prompt
from render_serve.protocol.errors import RenderError, SetupError
from render_serve.protocol.rendered import Feature, Rendered, RenderStats
from render_serve.render import budget
from render_serve.render.adapt.plan import Notes
from render_serve.render.dialects.fields import Rules
from render_serve.render.dialects.table import CHAT, read_request
from render_serve.render.encoding.encoder import Encoded, Encoder, make_encoder
from render_serve.render.formats.extension import SEAM
from render_serve.render.formats.registry import find_extension
from render_serve.render.identity import build_manifest
from render_serve.render.lengths import Screen, check_fits, checked_ids, truncate
from render_serve.render.memory import release_free_memory
from render_serve.render.model_defaults import (
    context_length,
    embedding_count,
    eos_token_ids,
    sampling_defaults,
)
from render_serve.render.model_files import ModelFiles, choose_templates, load_model_files
from render_serve.render.options import RenderOptions
from render_serve.render.seams import encode_apart
from render_serve.render.surrogates import mend, mend_body
from render_serve.render.tokenizer import load_tokenizer
from render_serve.render.transformers_loader import HostedTokenizer
from render_serve.render.writer import PromptWriter, Written


def utc_today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


class Renderer:
    """Turns requests into token IDs. Safe to share between threads."""

    def __init__(
        self,
        files: ModelFiles,
        options: RenderOptions,
        today: Callable[[], datetime.date] = utc_today,
    ) -> None:
        self.files = files
        self.options = options
        self._today = today
        sources = choose_templates(files.templates, options.chat_template)
        self.extension = find_extension(options.prompt_format, files.config)
        if options.chat_template and self.extension.builds_prompt:
            if options.prompt_format != "auto":
                raise SetupError(f"the {self.extension.name} prompt format uses no --chat-template")
            self.extension = find_extension("none", files.config)
        self.tokenizer = load_tokenizer(files, options, self.extension)
        pipeline = self.tokenizer.pipeline
        self.encoder: Encoder = (
            pipeline if isinstance(pipeline, HostedTokenizer) else make_encoder(pipeline, options)
        )
        self._writer = PromptWriter(sources, self.tokenizer, self.extension, options)
        self.templates = self._writer.templates
        self.control_tokens = self._writer.control_tokens
        self.cut_short = self._writer.cut_short  # The limit that stopped probing, if one did.
        limit = options.max_model_len
        self.max_model_len = (
            None if limit == "none" else context_length(files) if limit == "auto" else limit
        )
        self.sampling_defaults = sampling_defaults(files)
        self.eos_token_ids = eos_token_ids(files, self.tokenizer)
        # A model may have more embeddings than its tokenizer has tokens, and may generate them.
        self._id_limit = max(self.tokenizer.vocab_size, embedding_count(files))
        self._strips = any(t.lstrip or t.rstrip for t in self.tokenizer.added_tokens.values())
        self._added_bos = None if options.match == "vllm" else self._find_added_bos()
        self._digest: str | None = None
        self.fingerprint = build_manifest(self)
        self._digest = self.fingerprint.digest if self.fingerprint.complete else None
        release_free_memory()

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> Self:
        """Loads a hub model or a folder. Keywords mirror the flags. Raises `SetupError`."""
        settings = RenderOptions.from_keywords(options)
        return cls(load_model_files(os.fspath(model), settings.revision), settings)

    def render(self, request: Json) -> Rendered:
        """Renders an OpenAI chat body. Raises `RenderError`."""
        return self.render_request(CHAT.path, request)[0]

    def render_request(self, path: str, body: Json) -> list[Rendered]:
        """Renders each prompt of a body for the API at `path`, such as /v1/messages."""
        if not isinstance(body, dict):
            raise RenderError('a request must be an object, such as {"messages": [...]}')
        notes: Notes = {}
        rules = Rules(match_vllm=self.options.match == "vllm")
        call = read_request(path, mend_body(body, notes), rules)
        results = [self.render_prompt(prompt) for prompt in call.prompts]
        for rendered in results:
            rendered.warnings = (*_notices(notes), *call.warnings, *rendered.warnings)
        return results

    def render_prompt(
        self,
        prompt: Prompt,
        *,
        date: datetime.date | None = None,
        check_length: bool = True,
        omit_media: bool = False,
    ) -> Rendered:
        """Renders the internal form.

        `date` stands in for the clock, and so yields to a pinned date. With `omit_media`, a
        prompt that holds media is measured without it and gets no fingerprint.
        """
        date = self.options.date or date or self._today()
        notes: Notes = {}
        started = perf_counter()
        is_chat = isinstance(prompt, Conversation)
        param = "messages" if is_chat else "prompt"
        limit = self.max_model_len if check_length and prompt.truncation is None else None
        screen = Screen(partial(self._count, prompt.cache_salt), limit, param)
        if isinstance(prompt, Conversation):
            text, features, literal, escaped = self._write(prompt, date, omit_media, notes, screen)
            source: str | Sequence[int] = text
        else:
            source, features = prompt.prompt, {Feature.TEXT, Feature.COMPLETION}
            literal, escaped = (), False
        was_written = perf_counter()
        if isinstance(source, str):
            budget.spend(2 * sys.getsizeof(source), "the prompt's text", param)
            screen.check(source)
            text, (ids, cached_tokens) = self._encode(source, literal, prompt, notes)
        else:
            text, ids, cached_tokens = "", checked_ids(source, self._id_limit), 0
        stats = RenderStats(was_written - started, perf_counter() - was_written, cached_tokens)
        uncounted = self.extension.uncounted_tokens if is_chat else 0
        if prompt.truncation is not None:
            features.add(Feature.TRUNCATION)
            side = prompt.truncation.side or self.options.truncation_side
            kept = truncate(ids, prompt.truncation.keep, side, self.max_model_len, notes)
            if len(kept) < len(ids):
                ids, text = kept, self.tokenizer.decode(kept.tolist())
                uncounted = min(uncounted, len(ids)) if side == "left" else 0
        if check_length:
            check_fits(len(ids), self.max_model_len, param)
        budget.spend(len(ids) * budget.TOKEN_BYTES, "the prompt's tokens", param)
        return Rendered(
            ids=ids,
            text=text if isinstance(source, str) else None,
            fingerprint=None if Feature.MEDIA in features else self._digest,
            date=date,
            warnings=_notices(notes) if notes else (),
            features=frozenset(features),
            escaped=escaped,
            uncounted_tokens=uncounted,
            stats=stats,
        )

    def _write(
        self,
        conversation: Conversation,
        date: datetime.date,
        omit_media: bool,
        notes: Notes,
        screen: Screen,
    ) -> Written:
        try:
            return self._writer.write(conversation, date, omit_media, notes, screen)
        except RecursionError:
            raise RenderError("the request is nested too deeply") from None

    def _count(self, cache_salt: str | None, piece: str) -> int:
        """The tokens that a slice of a prompt surely has: a token beside it may take its spaces."""
        piece = mend(piece.strip() if self._strips else piece, {})
        return len(self.encoder.encode(piece.replace(SEAM, ""), cache_salt=cache_salt).ids)

    def _encode(
        self, text: str, literal: Sequence[tuple[int, int]], prompt: Prompt, notes: Notes
    ) -> tuple[str, Encoded]:
        seams = self.extension.builds_prompt and SEAM in text
        encode = partial(encode_apart, self.encoder) if seams else self.encoder.encode
        add, salt = prompt.add_special_tokens, prompt.cache_salt
        try:
            encoded = encode(text, add_special_tokens=add, literal=literal, cache_salt=salt)
        except (TypeError, ValueError):  # An escape in a call's arguments can hide a surrogate.
            text = mend(text, notes)
            encoded = encode(text, add_special_tokens=add, literal=literal, cache_salt=salt)
        ids = encoded.ids
        if add and len(ids) > 1 and ids[0] == ids[1] == self._added_bos:
            notes["bos_not_added"] = "The prompt already starts with BOS, so none was added."
            encoded = encoded._replace(ids=ids[1:])
        return text.replace(SEAM, "") if seams else text, encoded

    def _find_added_bos(self) -> int | None:
        bare, framed = (
            self.encoder.encode("a", add_special_tokens=add).ids for add in (False, True)
        )
        return int(framed[0]) if len(framed) and not np.array_equal(framed[:1], bare[:1]) else None


def _notices(notes: Notes) -> tuple[Notice, ...]:
    return tuple(Notice(code, message) for code, message in notes.items())
