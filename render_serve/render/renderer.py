"""A prompt in its internal form to segments of token IDs."""

import copy
import dataclasses
import datetime
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Self

import numpy as np

from render_serve.protocol.conversation import Completion, Conversation, Notices, Prompt
from render_serve.protocol.errors import RenderError, SetupError, refuse
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import (
    Feature,
    KeptPrefix,
    Rendered,
    RenderStats,
    Segment,
    TokenIds,
)
from render_serve.render import budget, turns
from render_serve.render.adapt import samples
from render_serve.render.adapt.media import reads_only_text
from render_serve.render.adapt.vllm_habits import learn_habits
from render_serve.render.encoding.added_tokens import Gap
from render_serve.render.encoding.encoder import Encoder, make_encoder
from render_serve.render.encoding.stages import Encoded, Ranges, clip
from render_serve.render.encoding.tuned import TunedEncoder
from render_serve.render.formats.extension import SEAM
from render_serve.render.formats.registry import find_extension, is_plug_in
from render_serve.render.images.choice import find_processor, image_facts, log_no_images
from render_serve.render.images.expansion import Expander
from render_serve.render.images.processor import ImageProcessor, UnknownProcessor
from render_serve.render.images.reading import ImageReader, Picture
from render_serve.render.lengths import (
    LengthCheck,
    check_fits,
    checked_ids,
    images_within,
    truncate,
)
from render_serve.render.loading.model_files import (
    ModelFiles,
    choose_templates,
    context_length,
    embedding_count,
    eos_token_ids,
    sampling_defaults,
)
from render_serve.render.loading.sharing import SharedTokenizers
from render_serve.render.loading.tokenizer import ModelTokenizer, load_tokenizer
from render_serve.render.loading.transformers_loader import HostedTokenizer
from render_serve.render.loading.vllm_template import warn_of_vllms_template
from render_serve.render.options import RenderOptions
from render_serve.render.prompt_writer import PromptWriter
from render_serve.render.spans.continuation import Continued, Continuer
from render_serve.render.spans.drafts import Drafter
from render_serve.render.spans.layout import Draft
from render_serve.render.spans.mask import Mask, cut_mask, mask_of
from render_serve.render.spans.offsets import Spellings
from render_serve.render.spans.prefix import PARAM as PREFIX
from render_serve.render.surrogates import LONE_SURROGATE, repair_text

_BYTES_PER_SEGMENT = 2048  # Each is a call to the encoder.


def utc_today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


class PromptRenderer:
    """The part of a `Renderer` that knows no API. Safe to share between threads."""

    def __init__(
        self,
        files: ModelFiles,
        options: RenderOptions,
        today: Callable[[], datetime.date] = utc_today,
        shared: SharedTokenizers | None = None,
    ) -> None:
        self.files = files
        self.options = options
        self._today = today
        self._shared = shared
        self._sources = choose_templates(files.templates, options.chat_template)
        self.extension = find_extension(options.prompt_format, files.config)
        if options.chat_template and self.extension.builds_prompt:
            if options.prompt_format != "auto":
                raise SetupError(f"the {self.extension.name} prompt format uses no --chat-template")
            self.extension = find_extension("none", files.config)
        tokenizer = self._share(load_tokenizer(files, options, self.extension.make_tokenizer))
        eos = tokenizer.special_tokens.get("eos_token")
        self.eos_token_ids = eos_token_ids(files, tokenizer.token_to_id(eos) if eos else None)
        self._processor = find_processor(files, options, self.extension.builds_prompt)
        self._use(tokenizer)
        if self.image_processor is None:
            log_no_images(files, options, self._writer.no_images)
        if options.match == "vllm" and not self.extension.builds_prompt:
            warn_of_vllms_template(files, options)
        limit = options.max_model_len
        self.max_model_len = (
            None if limit == "none" else context_length(files) if limit == "auto" else limit
        )
        self.longest_limit = self.max_model_len  # That a request may name, for output or a cut.
        self.sampling_defaults = sampling_defaults(files)
        # A model may have more embeddings than its tokenizer has tokens, and may generate them.
        self.id_limit = max(self.tokenizer.vocab_size, embedding_count(files))

    def _share(self, tokenizer: ModelTokenizer) -> ModelTokenizer:
        return self._shared.share(tokenizer) if self._shared else tokenizer

    def _use(self, tokenizer: ModelTokenizer) -> None:
        self.tokenizer, pipeline, options = tokenizer, tokenizer.pipeline, self.options
        self.encoder: Encoder = (
            pipeline
            if isinstance(pipeline, HostedTokenizer)
            else make_encoder(pipeline, options, tokenizer.parts)
        )
        tuned = self.encoder if isinstance(self.encoder, TunedEncoder) else None
        # Turns share their parsed messages and tools, and a plug-in may change what it is given.
        keeps_turns = options.cache and not is_plug_in(self.extension)
        self.beginnings = tuned.beginnings if tuned and keeps_turns else None
        if options.media == "auto" and not reads_only_text(self.files.config):
            options = dataclasses.replace(options, media="reject")
        self._use_formats(options)
        self._drafter = Drafter(self._writer, tokenizer, self.eos_token_ids)
        self._spellings = Spellings(tokenizer)
        self.templates = self._writer.templates
        self.control_tokens = self._writer.control_tokens
        self.cut_short = self._writer.cut_short  # The limit that stopped probing, if one did.
        self._strips = any(t.lstrip or t.rstrip for t in tokenizer.added_tokens.values())
        self._added_bos = None if options.match == "vllm" else self._find_added_bos()
        self.vllm_habits = (
            learn_habits(self.templates, self._sample)._replace(sees_images=bool(self._images))
            if options.match == "vllm"
            else None
        )
        self.digest: str | None = None  # Set once the fingerprint is known to be complete.

    def _use_formats(self, options: RenderOptions) -> None:
        """Images are rendered only if the processor, the tokenizer and the template all agree."""
        writer = partial(PromptWriter, self._sources, self.tokenizer, self.extension, options)
        found = self._processor
        self._images: ImageReader | None = None
        self.image_processor: ImageProcessor | None = None
        self.image_facts: Mapping[str, Any] = {}  # For the fingerprint.
        if not isinstance(found, ImageProcessor):
            self._writer = writer(None, found)
            return
        try:
            expander = Expander(found, self._encode_plain, self.tokenizer.decode)
            self._writer = writer(expander)
            if not any(self._writer.image_roles.values()):
                raise UnknownProcessor(f"the chat template writes no {found.placeholder} for it")
        except UnknownProcessor as error:
            self._writer = writer(None, str(error))
            return
        self._images = ImageReader(expander, options.limit_mm_per_prompt, options.max_image_pixels)
        self.image_processor, self.image_facts = found, image_facts(found, self._writer.image_roles)

    def _encode_plain(self, text: str) -> list[int]:
        ids: list[int] = turns.apart(lambda: self.encoder.encode(text)).ids.tolist()
        return ids

    def _sample(self, chat: Conversation) -> str:
        return self._writer.write(chat, samples.DATE, False, Notices()).text

    def matching_vllm(self, tokenizer: ModelTokenizer) -> Self:
        """A copy with `--match vllm` and no cache. It reads no file: one may have changed."""
        twin = copy.copy(self)
        twin.options = dataclasses.replace(
            self.options, match="vllm", control_tokens="parse", cache=False, encoder="tokenizers"
        )
        twin._use(tokenizer if tokenizer is self.tokenizer else self._share(tokenizer))
        return twin

    def with_context(self, tokens: int) -> Self:
        """A copy that shares the caches. A limit that a request could name, it still can."""
        twin = copy.copy(self)
        twin.max_model_len, twin.longest_limit = tokens, max(tokens, self.longest_limit or 0)
        return twin

    def render_prompt(
        self,
        prompt: Prompt,
        *,
        date: datetime.date | None = None,
        check_length: bool = True,
        omit_media: bool = False,
        prefix: KeptPrefix | None = None,
        masked: bool = False,
    ) -> Rendered:
        """Renders the internal form.

        `date` stands in for the clock, and so yields to a pinned date. With `omit_media`, a
        prompt that holds media is measured without it and gets no fingerprint. `prefix` and
        `masked` are for conversations.
        """
        date = self.options.date or date or self._today()
        notes = Notices()
        started = perf_counter()
        is_chat = isinstance(prompt, Conversation)
        param = "messages" if is_chat else "prompt"
        limit = self.max_model_len if check_length and prompt.truncation is None else None
        length_check = LengthCheck(partial(self._count, prompt.cache_salt), limit, param)
        draft = kept = mask = None
        pictures: Sequence[Picture] = ()
        if isinstance(prompt, Conversation):
            if self._images and not prompt.image_settings:
                prompt, pictures = self._images.read(prompt)
            if pictures:
                embeds, chars = (sum(p.embeds for p in pictures), sum(p.chars for p in pictures))
                length_check = length_check.with_images(embeds, chars)
            try:
                written = self._writer.write(prompt, date, omit_media, notes, length_check)
            except RecursionError:
                raise RenderError("the request is nested too deeply") from None
            text, features, literal, escaped, _ = written
            source: str | Sequence[int] = text
            if prefix or masked:
                draft = self._drafter.draft(prompt, written, date, notes)
        else:
            source, features = prompt.prompt, {Feature.TEXT, Feature.COMPLETION}
            literal, escaped = (), False
        was_written = perf_counter()
        if isinstance(source, str):
            budget.spend(2 * sys.getsizeof(source), "the prompt's text", param)
            length_check.check(source)
            if prefix and draft:
                encode = partial(self._encode_part, prompt, notes)
                continuer = Continuer(self.tokenizer, encode, self.id_limit, limit)
                kept = continuer.go_on(prefix, draft, masked, notes)
            if kept:
                text, encoded = kept.layout.text if kept.layout else "", kept.encoded
            else:
                text, encoded = self._encode(source, literal, prompt, notes)
        else:
            text, encoded = "", Encoded(checked_ids(source, self.id_limit))
        ids, cached_tokens, segments = encoded
        images: Sequence[ImageSpan] = ()
        if self._images and pictures:
            files = [(picture.file, picture.param) for picture in pictures]
            images = self._images.expander.spans(ids, files, PREFIX if kept else param, bool(kept))
        stats = RenderStats(was_written - started, perf_counter() - was_written, cached_tokens)
        if masked and draft:
            check_fits(len(ids), limit, param)
            mask = self._mask(draft, kept, ids, notes)
            for image in images:  # Even in the assistant's turn, no model samples them.
                mask.mask[image.start : image.end] = [0] * (image.end - image.start)
        uncounted = self.extension.uncounted_tokens if is_chat else 0
        if prompt.truncation is not None:
            features.add(Feature.TRUNCATION)
            side = prompt.truncation.side or self.options.truncation_side
            keep = prompt.truncation.keep
            most = self.max_model_len if keep == -1 else self.longest_limit
            whole = self._images.expander.framed(ids, images) if self._images else ()
            left = truncate(ids, keep, side, most, notes, whole)
            if len(left) < len(ids):
                first = len(ids) - len(left) if side == "left" else 0
                images = images_within(images, first, len(left))
                ids, text, segments = left, self.tokenizer.decode(left.tolist()), ()
                uncounted = min(uncounted, len(ids)) if side == "left" else 0
                mask = mask and cut_mask(mask, len(ids), side, notes)
        if check_length:
            check_fits(len(ids), self.max_model_len, param)
        budget.spend(len(ids) * budget.TOKEN_BYTES, "the prompt's tokens", param)
        return Rendered(
            ids=ids,
            text=text if isinstance(source, str) and (text or not kept) else None,
            fingerprint=None if Feature.MEDIA in features else self.digest,
            date=date,
            warnings=tuple(notes.values()),
            features=frozenset(features),
            escaped=escaped,
            uncounted_tokens=uncounted,
            stats=stats,
            segments=segments or (Segment(ids, text or None),),
            images=images,
            kept_tokens=kept.kept_tokens if kept else 0,
            assistant_tokens_mask=mask.mask if mask else None,
            message_spans=mask.spans if mask else None,
        )

    def check_images(self, ids: TokenIds, given: Sequence[ImageSpan]) -> Sequence[ImageSpan]:
        """The whole spans for a caller's own IDs, which must hold what a render would."""
        if not given:
            return ()
        if self._images is None:
            refuse("content_parts", f"holds an image, and {self._writer.no_images}")
        files = [(image.file, image.param) for image in given]
        found = self._images.expander.spans(ids, files, "token_ids", given=True)
        for theirs, ours in zip(given, found, strict=True):
            if (theirs.start, theirs.end) != (ours.start, ours.end):
                place = f"offset {ours.start} and length {ours.end - ours.start}"
                refuse(theirs.param, f"needs the {place} in features")
        return found

    def _mask(self, draft: Draft, kept: Continued | None, ids: TokenIds, notes: Notices) -> Mask:
        layout, count = (kept.layout, kept.kept_tokens) if kept else (None, 0)
        has_tags = self._writer.has_generation_tags(draft.chat)
        return mask_of(draft, layout, ids, count, self._spellings, has_tags, notes)

    def _encode_part(self, prompt: Prompt, notes: Notices, text: str, literal: Ranges) -> Encoded:
        bare = Completion(prompt=text, add_special_tokens=False, cache_salt=prompt.cache_salt)
        return self._encode(text, literal, bare, notes)[1]

    def _count(self, cache_salt: str | None, piece: str) -> int:
        """The tokens that a slice of a prompt surely has: a token beside it may take its spaces."""
        piece = repair_text(piece.strip() if self._strips else piece)
        return len(self.encoder.encode(piece.replace(SEAM, ""), cache_salt=cache_salt).ids)

    def _encode(
        self, text: str, literal: Ranges, prompt: Prompt, notes: Notices
    ) -> tuple[str, Encoded]:
        apart = self.extension.builds_prompt and SEAM in text
        encode = partial(_encode_apart, self.encoder) if apart else self.encoder.encode
        add, salt = prompt.add_special_tokens, prompt.cache_salt
        try:
            encoded = encode(text, add_special_tokens=add, literal=literal, cache_salt=salt)
        except (TypeError, ValueError):  # An escape in a call's arguments can hide a surrogate.
            if (repaired := repair_text(text)) == text:
                raise
            notes.add(*LONE_SURROGATE)
            return self._encode(repaired, literal, prompt, notes)
        ids = encoded.ids
        if add and len(ids) > 1 and ids[0] == ids[1] == self._added_bos:
            why = "The prompt already starts with BOS, so none was added."
            notes.add("bos_not_added", why, "add_special_tokens")
            encoded = Encoded(ids[1:], encoded.cached_tokens)
        return text.replace(SEAM, "") if apart else text, encoded

    def _find_added_bos(self) -> int | None:
        bare, framed = (
            self.encoder.encode("a", add_special_tokens=add).ids for add in (False, True)
        )
        return int(framed[0]) if len(framed) and not np.array_equal(framed[:1], bare[:1]) else None


def _encode_apart(
    encoder: Encoder,
    text: str,
    *,
    add_special_tokens: bool,
    literal: Ranges,
    cache_salt: str | None,
) -> Encoded:
    """For a format that has marked places that no token may span."""
    budget.require(text.count(SEAM) * _BYTES_PER_SEGMENT, "the parts of the messages", "messages")
    segments: list[Segment] = []
    offset = cached = 0
    for piece in text.split(SEAM):
        inside = clip(literal, Gap(offset, offset + len(piece)))
        add = add_special_tokens and not segments
        found = encoder.encode(piece, add_special_tokens=add, literal=inside, cache_salt=cache_salt)
        segments += found.segments or [Segment(found.ids, piece)]
        offset, cached = offset + len(piece) + len(SEAM), cached + found.cached_tokens
    return Encoded(np.concatenate([segment.ids for segment in segments]), cached, segments)
