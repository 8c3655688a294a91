"""Images beside token IDs, in vLLM's form: ranges in `features`, and files in `content_parts`."""

from collections.abc import Sequence

from render_serve.dialects.fields import Fields
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import refuse
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds
from render_serve.render import budget
from render_serve.render.images.header import read_image
from render_serve.render.images.reading import too_many_images
from render_serve.render.options import RenderOptions

_TENSORS = ("kwargs_data", "kwargs_refs", "mm_metadata")
_MASK_BYTES = 16  # For each token, as a list and as JSON.


def write_features(images: Sequence[ImageSpan], ids: TokenIds, modality: str = "image") -> Json:
    """As vLLM answers `mm_payload: "none"`."""
    places = []
    for image in images:
        is_embed = ids[image.start : image.end] == image.embed_id
        budget.require(len(is_embed) * _MASK_BYTES, "the images' tokens")
        mask = None if is_embed.all() else is_embed.tolist()
        places.append({"offset": image.start, "length": len(is_embed), "is_embed": mask})
    return {
        "mm_hashes": {modality: [image.file.digest for image in images]},
        "mm_placeholders": {modality: places},
        "kwargs_data": None,
    }


def write_parts(images: Sequence[ImageSpan]) -> list[Json]:
    return [{"type": "image_url", "url": image.file.url} for image in images]


def read_images(body: Fields, ids: TokenIds, limits: RenderOptions) -> list[ImageSpan]:
    """Checks the hashes against the files. No span has `unexpanded`, which needs a renderer."""
    if body.json.get("features") is None and not body.optional("content_parts", list):
        return []
    features, parts = body.child("features"), list(body.children("content_parts"))
    if body.json.get("features") is None:
        refuse("content_parts", "needs the token_ids and the features of a render reply")
    features.unsupported(*_TENSORS, why="send each image's data URL in content_parts")
    if len(kinds := features.required("mm_placeholders", dict)) > 1:
        refuse(features.param("mm_placeholders"), "may hold images only")
    kind = next(iter(kinds), "image")
    places = list(features.child("mm_placeholders").children(kind))
    if len(parts) != len(places):
        why = f"must hold the {len(places)} images of features, each as a part with its data URL"
        refuse("content_parts", f"{why}, and it holds {len(parts)}")
    if len(parts) > limits.limit_mm_per_prompt:
        raise too_many_images("content_parts", limits.limit_mm_per_prompt)
    hashes = features.child("mm_hashes").optional(kind, list) or []
    spans: list[ImageSpan] = []
    for at, (part, place) in enumerate(zip(parts, places, strict=True)):
        start, end, embed_id = _read_place(place, ids, spans[-1].end if spans else 0)
        file = read_image(_data_url(part), part.path, limits.max_image_pixels)
        if hashes[at : at + 1] != [file.digest]:
            refuse(part.path, f"is not the image whose SHA-256 features.mm_hashes has at {at}")
        spans.append(ImageSpan(file, start, end, embed_id, (), part.path))
    return spans


def _read_place(place: Fields, ids: TokenIds, free: int) -> tuple[int, int, int]:
    """The start, the end and the token that is embedded. Tokens before `free` are taken."""
    start, length = place.required("offset", int), place.required("length", int)
    if not free <= start < start + length <= len(ids):
        refuse(place.path, "must lie inside token_ids, after the image before it")
    mask = place.optional("is_embed", list)
    if mask is not None and (len(mask) != length or True not in mask):
        refuse(place.param("is_embed"), "must have an entry for each token, and one that is true")
    return start, start + length, int(ids[start + (mask.index(True) if mask else 0)])


def _data_url(part: Fields) -> str:
    """vLLM's part is flat. A chat request's will do too."""
    part.one_of("type", ("image_url",))
    owner = part.child("image_url") if type(part.json.get("image_url")) is dict else part
    if (url := owner.required("url", str))[:5].lower() != "data:":
        refuse(owner.param("url"), "must be a data URL: nothing is fetched")
    return url
