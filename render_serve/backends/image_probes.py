"""The probes that show whether an engine makes the tokens of an image that we do."""

import contextlib
import datetime
import io

import pybase64

from render_serve.dialects.tokens.reader import GENERATE_PATH
from render_serve.pipeline.body import body_of
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.prepare import PrepareOptions, prepare
from render_serve.pipeline.probes import PROBE_DATE, Probe, chat, parts, turn
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import Feature
from render_serve.render.images.processor import ImageProcessor

_ORIENTATION, _QUARTER_TURN = 0x0112, 6  # In EXIF.
_WIDEST = 5120  # At 4:3 that is past 2^24 pixels, the highest limit that a family has by default.
_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)


class Expansion(Probe):
    """Our IDs and images, sent as a caller's would be. So no habit of an engine's plays a part."""

    __slots__ = ()

    @property
    def request(self) -> TokenRequest:
        request: TokenRequest = self.body["request"]
        return request

    def ids(self, model: ServedModel, date: datetime.date) -> list[int]:
        ids: list[int] = self.request.token_ids.tolist()
        return ids


class ImageProbes:
    """Empty if the model's images are not rendered. None is past a limit of our own."""

    def __init__(self, model: ServedModel) -> None:
        self.chats: list[Probe] = []
        self.expansions: list[Probe] = []  # Of the same chats.
        if (processor := model.renderer.image_processor) is None:
            return
        # A strip has few tiles, so these two cost an engine's vision tower little.
        wide, turned = _part(384, 48), _part(400, 60, _QUARTER_TURN)
        several = model.renderer.options.limit_mm_per_prompt > 1
        width = _past_limit(processor)
        for name, content in {
            "two-images": [wide, *parts("Or this?"), turned] if several else [turned],
            "tiny-image": [_part(30, 10)],
            "screenshot": [_part(1920, 1080)],
            "large-image": [_part(width, width * 3 // 4)],
        }.items():
            with contextlib.suppress(RenderError):
                probe = chat(name, Feature.IMAGES, turn("user", [*content, *parts("What is it?")]))
                self.expansions.append(_expansion(model, probe))
                self.chats.append(probe)


def _expansion(model: ServedModel, probe: Probe) -> Expansion:
    options = PrepareOptions("count", date=PROBE_DATE)
    (rendered,) = prepare(model, probe.path, body_of(probe.body), options).rendered
    request = TokenRequest(
        request_id="", token_ids=rendered.ids, images=rendered.images, sampling=_ONE_TOKEN
    )
    return Expansion(f"{probe.name}-as-ids", Feature.IMAGES, GENERATE_PATH, {"request": request})


def _past_limit(processor: ImageProcessor) -> int:
    """A width well past that at which we scale an image down, so that another limit shows."""
    side = _WIDEST
    with contextlib.suppress(ValueError):
        largest = processor.expand(side, side)
        while side > 256 and processor.expand(smaller := side * 9 // 10, smaller) == largest:
            side = smaller
    return min(2 * side, _WIDEST)


def _part(width: int, height: int, orientation: int | None = None) -> Json:
    """A white PNG, of a few kilobytes at most."""
    from PIL import Image

    exif, file = Image.Exif(), io.BytesIO()
    if orientation is not None:
        exif[_ORIENTATION] = orientation
    Image.new("1", (width, height), 1).save(file, "PNG", exif=exif if orientation else None)
    url = f"data:image/png;base64,{pybase64.b64encode_as_string(file.getvalue())}"
    return {"type": "image_url", "image_url": {"url": url}}
