"""Reads the headers of a conversation's images, and leaves a tag in the place of each."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from render_serve.protocol.conversation import Conversation, InlineImage, Message, Part, Prompt
from render_serve.protocol.errors import LimitError, refuse
from render_serve.protocol.images import ImageFile
from render_serve.render import budget, turns
from render_serve.render.adapt.images import image_tag
from render_serve.render.images.expansion import Expander
from render_serve.render.images.header import read_image

_IMAGE_BYTES = 1024  # Its tag, its digest, its span and its place in a reply.


class Picture(NamedTuple):
    file: ImageFile
    param: str
    embeds: int  # The tokens that its embeddings replace,
    chars: int  # and the length of its text in the prompt.


class ImageReader(NamedTuple):
    expander: Expander
    max_images: int
    max_pixels: int

    def read(self, chat: Conversation) -> tuple[Conversation, Sequence[Picture]]:
        """Other media stays. An image that the previous turn held is not read again."""
        sent = chat.messages

        def step(
            start: int, stop: int, before: tuple[Picture, ...]
        ) -> tuple[list[Message], tuple[Picture, ...]]:
            messages, found = list(sent[start:stop]), list(before)
            held = {at: images for at, m in enumerate(messages) if (images := _images_of(m))}
            self._check_count([image for images in held.values() for image in images], len(found))
            for at in held:
                parts = tuple(self._tagged(part, found) for part in messages[at].content or ())
                messages[at] = messages[at]._replace(content=parts)
            return messages, tuple(found)

        none: tuple[Picture, ...] = ()
        messages, pictures = turns.fold(ImageReader, sent, self, none, step)
        if pictures and chat.continue_final_message:
            _check_continued(sent[-1])
        return (replace(chat, messages=messages) if pictures else chat), pictures

    def _check_count(self, images: Sequence[InlineImage], before: int) -> None:
        if before + len(images) > self.max_images:
            raise too_many_images(images[self.max_images - before].param, self.max_images)

    def _tagged(self, part: Part, found: list[Picture]) -> Part:
        if not isinstance(part, InlineImage):
            return part
        file = read_image(part.data, part.param, self.max_pixels)
        expansion = self.expander.of_file(file, part.param)
        budget.spend(_IMAGE_BYTES, "the images", part.param)
        rebuilt = 0 if file.url is part.data else sys.getsizeof(file.url)
        turns.hold(_IMAGE_BYTES + rebuilt)
        found.append(Picture(file, part.param, expansion.embeds, len(expansion.text)))
        return image_tag(file.width, file.height)


def too_many_images(param: str, limit: int) -> LimitError:
    why = f"is past the limit of {limit} images (--limit-mm-per-prompt)"
    return LimitError(f"{param} {why}", param=param)


def inline_images(prompt: Prompt) -> Iterator[InlineImage]:
    messages = prompt.messages if isinstance(prompt, Conversation) else ()
    return chain.from_iterable(map(_images_of, messages))


def _check_continued(last: Message) -> None:
    """An assistant's image may move to a turn after it, and no text can go on from an image."""
    images = _images_of(last)
    if images and (last.role != "user" or (last.content or "")[-1] is images[-1]):
        refuse(images[-1].param, "is an image in the message that is to be continued")


def _images_of(message: Message) -> list[InlineImage]:
    parts = message.content if type(message.content) is tuple else ()
    return [part for part in parts if isinstance(part, InlineImage)]
