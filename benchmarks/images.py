"""Times chats with images on the render service and on vLLM's Rust render server.

That server is asked twice: for its default reply, which has the tensors, and for one without them.
"""

import argparse
import io
import json
import os
import random
import shutil
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pybase64
from PIL import Image, ImageDraw

from benchmarks.render_bench import report, servers
from render_serve.bench.render_client import RENDER_PATH, Connection
from tests.support.vision_models import vision_folder

_SIZE = (1920, 1080)
_WARM_UP = 3
_NO_TENSORS = "Rust, no tensors"

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    timed: bool = True


class _Range(msgspec.Struct):
    offset: int
    length: int


class _Features(msgspec.Struct):
    mm_placeholders: dict[str, list[_Range]]


class _Reply(msgspec.Struct):
    token_ids: list[int]
    features: _Features


def photo(rng: np.random.Generator, size: tuple[int, int] = _SIZE) -> Image.Image:
    """Smooth colours, with texture and grain, which compress as a camera's pictures do."""
    layers = [
        Image.fromarray(rng.integers(0, 256, (size[1] // cell, size[0] // cell, 3), np.uint8))
        for cell in (120, 8, 2)
    ]
    colours, texture, grain = (layer.resize(size, Image.Resampling.BILINEAR) for layer in layers)
    return Image.blend(Image.blend(colours, texture, 0.25), grain, 0.12)


def screenshot(rng: np.random.Generator) -> Image.Image:
    """Lines of text beside a picture, which makes a PNG of about 1 MB."""
    screen = Image.new("RGB", _SIZE, "white")
    screen.paste(photo(rng, (800, 560)), (1080, 40))
    draw = ImageDraw.Draw(screen)
    for top in range(40, 1040, 40):
        draw.text((40, top), rng.bytes(40).hex(" ", 3), "black")
    return screen


def shown(image: Image.Image, format: str, text: str) -> Message:
    image.save(file := io.BytesIO(), format, quality=90, compress_level=1)
    url = f"data:image/{format.lower()};base64,{pybase64.b64encode_as_string(file.getvalue())}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def photos(rng: np.random.Generator, count: int) -> Iterator[Chat]:
    for number in range(_WARM_UP + count):
        yield Chat([shown(photo(rng), "JPEG", "What is in this picture?")], number >= _WARM_UP)


def next_turns(rng: np.random.Generator, count: int, earlier: int) -> Iterator[Chat]:
    """Each is a new conversation's turn, sent after the one before it. No picture is in two."""
    for _ in range(count):
        messages: list[Message] = [{"role": "system", "content": "Work the browser for me."}]
        for step in range(earlier + 1):
            messages.append(shown(screenshot(rng), "PNG", f"The screen after step {step}."))
            messages.append({"role": "assistant", "content": f"I click on line {step + 1}."})
        yield Chat(messages[:-3], timed=False)
        yield Chat(messages[:-1])


def measure(contestants: dict[str, Connection], chats: Iterator[Chat]) -> list[str]:
    """A table row's cells. Ours comes first in `contestants`."""
    rng = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in contestants}
    sizes: dict[str, int] = {}
    for messages, timed in chats:
        replies = []
        for name in rng.sample(list(contestants), len(contestants)):
            fields = {"mm_payload": "none"} if name == _NO_TENSORS else {}
            body = json.dumps({"model": "m", "messages": messages, **fields}).encode()
            answer = contestants[name].send(RENDER_PATH, body)
            contestants[name].send("/health")  # Waits for what the server does after its reply.
            replies.append(msgspec.json.decode(answer.body, type=_Reply))
            if timed:
                times[name].append(1000 * answer.seconds)
                sizes[name] = len(answer.body)
        if any(reply != replies[0] for reply in replies):
            sys.exit("the servers' token IDs or image ranges differ")
    ours, *theirs = (statistics.median(taken) for taken in times.values())
    print("replies:", ", ".join(f"{name} {size / 1e6:.2f} MB" for name, size in sizes.items()))
    cells = [f"{len(body) / 1e6:.1f}", f"{len(replies[0].token_ids):,}", f"{ours:.1f}"]
    return cells + [cell for ms in theirs for cell in (f"{ms:.1f}", f"**{ms / ours:.1f}x**")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer = os.environ.get("RENDER_SERVE_TEST_VLLM_RS") or shutil.which("vllm-rs")
    parser.add_argument("--vllm-rs", default=peer, required=not peer)
    parser.add_argument("--requests", type=int, default=50, help="a tenth as many agent turns")
    parser.add_argument("--earlier", type=int, default=5, help="screenshots in an agent's history")
    parser.add_argument("--publish", action="store_true", help=f"update {report.PAGE}")
    args = parser.parse_args()
    servers.pin_client()
    shared = [vision_folder("qwen3_vl"), "--served-model-name", "m", "--host", "127.0.0.1"]
    rust = [args.vllm_rs, "render", *shared, "--max-model-len", 131_072]
    rng = np.random.default_rng(0)
    workloads = {
        "a 1080p JPEG": photos(rng, args.requests),
        f"next turn, {args.earlier} + 1 screenshots": next_turns(
            rng, max(args.requests // 10, 1), args.earlier
        ),
    }
    heads = ["workload", "body MB", "tokens", "median ms"]
    heads += ["Rust, default", "over Rust", _NO_TENSORS, "over Rust"]
    rows = [heads, ["---"] * len(heads)]
    with ExitStack() as stack:
        # One for each form of reply, so that neither finds what the other left in a cache.
        commands = {"ours": [*servers.RENDER_SERVE, *shared], "Rust": rust, _NO_TENSORS: rust}
        up = {name: stack.enter_context(servers.start(line)) for name, line in commands.items()}
        contestants = {
            name: stack.enter_context(Connection(server.url)) for name, server in up.items()
        }
        rows += [[name, *measure(contestants, chats)] for name, chats in workloads.items()]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows) + f"\n\n({servers.hardware()})"
    print(table)
    if args.publish:
        report.replace_section("images", table)


if __name__ == "__main__":
    main()
