import hashlib

import numpy as np

from render_serve.protocol.images import ImageFile, ImageSpan
from render_serve.router.kv.events import decode_batch
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from tests.support.kv_events import batch, check_index

PROMPT = list(range(100))
EMBED = 777


def keys(tokens=PROMPT, salt=None, as_text=False, adapter=None, images=()):
    return PromptKeys(np.array(tokens, np.uint32), salt, as_text, adapter=adapter, images=images)


def image(name, start, length):
    file = ImageFile(hashlib.sha256(name.encode()).hexdigest(), 1, 1, "")
    return ImageSpan(file, start, start + length, EMBED, [EMBED], "")


class One:
    """An index with one worker, and a clock."""

    def __init__(self, max_blocks=10_000, following=False):
        self.now = 0.0
        self.index = KvIndex(max_blocks, 100, lambda: self.now)
        self.cache = self.index.add()
        self.cache.following = following

    def hear(self, *events):
        self.index.apply(self.cache, decode_batch(batch(*events)).events)
        check_index(self.index)

    def serve(self, prompt, computed=True):
        self.index.book(self.cache, prompt)
        self.index.release(self.cache, prompt, computed)

    def overlap(self, prompt, after=0):
        self.now += after
        self.index.expire(self.cache)
        return self.index.overlaps(prompt, [self.cache])[0]
