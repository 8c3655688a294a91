"""Token IDs on the wire: a JSON array, or base64 of little-endian uint32."""

import base64
import binascii
from typing import Any

import numpy as np

from render_serve.protocol.rendered import TokenIds
from render_serve.render.dialects.fields import INT32_MAX, Fields, refuse, whole_number, wrong_type


def encode_ids(ids: TokenIds) -> str:
    return base64.b64encode(ids.astype("<u4", copy=False).tobytes()).decode("ascii")


def decode_ids(text: str, param: str = "token_ids_b64") -> TokenIds:
    try:
        raw = binascii.a2b_base64(text, strict_mode=True)
        return np.frombuffer(raw, "<u4").astype(np.uint32, copy=False)
    except ValueError:
        refuse(param, "must be base64 of little-endian 32-bit token IDs")


def id_list(value: Any, param: str) -> list[int]:
    if not isinstance(value, list):
        wrong_type(param, "an array of token IDs", value)
    if set(map(type, value)) == {int} and min(value) >= 0 and max(value) <= INT32_MAX:
        return value
    return [whole_number(item, f"{param}[{i}]", 0, INT32_MAX) for i, item in enumerate(value)]


def read_ids(body: Fields) -> TokenIds:
    """The prompt of a body that has either `token_ids` or `token_ids_b64`."""
    listed, packed = body.json.get("token_ids"), body.optional("token_ids_b64", str)
    if packed is None:
        ids = np.array(id_list(listed, body.param("token_ids")), np.uint32)
    elif listed is None:
        ids = decode_ids(packed, body.param("token_ids_b64"))
    else:
        refuse(body.param("token_ids_b64"), "cannot be sent together with token_ids")
    if not len(ids):
        refuse(body.param("token_ids"), "must not be empty")
    return ids


def check_vocabulary(ids: list[int], vocab_size: int, param: str) -> None:
    if ids and max(ids) >= vocab_size:
        at = next(i for i, token_id in enumerate(ids) if token_id >= vocab_size)
        refuse(f"{param}[{at}]", f"is {ids[at]}, outside the vocabulary of {vocab_size} tokens")
