"""`render-serve render MODEL [FILE]`: renders requests offline."""

import json
import re
import sys
from itertools import cycle
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from render_serve.cli.flags import flags, gather
from render_serve.protocol.errors import RenderError, SetupError
from render_serve.render.options import RenderOptions

if TYPE_CHECKING:
    from render_serve.cli.request_files import Record
    from render_serve.pipeline.renderer import Renderer
    from render_serve.protocol.rendered import Rendered

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command("render")
@click.argument("model")
@click.argument("file", type=click.File("rb"), default="-")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "ids", "tokens", "json"]),
    default="text",
    envvar="RENDER_SERVE_FORMAT",
    help="The prompt, its IDs, a view of its tokens, or a JSON line with all that is known.",
    show_default=True,
)
@click.option(
    "--api",
    metavar="NAME",
    default="auto",
    envvar="RENDER_SERVE_API",
    help="The requests' API, such as 'chat' or 'messages'. 'auto' goes by each one's keys.",
    show_default=True,
)
@flags(RenderOptions, omit=("tool_call_parser", "reasoning_parser"))
def command(model: str, file: BinaryIO, form: str, api: str, **values: Any) -> None:
    """Render requests from a JSON or JSON Lines FILE, or from standard input.

    A bad request is reported with its line number, the rest go on, and the exit status is 1.
    """
    from tqdm import tqdm

    from render_serve.cli.request_files import read_requests, request_of
    from render_serve.dialects.registry import DIALECTS
    from render_serve.pipeline.renderer import Renderer
    from render_serve.render.loading.model_files import load_model_files

    if api not in (names := ["auto", *(dialect.name for dialect in DIALECTS.values())]):
        raise click.BadParameter(f"{api!r} is not one of {', '.join(names)}", param_hint="--api")
    if file.isatty():
        raise SetupError("give a FILE, or pipe requests to standard input")
    options = gather(RenderOptions, values)
    renderer = Renderer(load_model_files(model, options.revision), options)
    seen = failed = 0
    # On a terminal, the results themselves show the progress.
    hidden = sys.stdout.isatty() or not sys.stderr.isatty()
    with tqdm(total=_size(file), unit="B", unit_scale=True, delay=1, disable=hidden) as bar:

        def report(record: "Record", message: str) -> None:
            bar.write(_printable(f"{record.where}: {' '.join(message.split())}"), sys.stderr)

        for record in read_requests(file, bar.update):
            seen += 1
            try:
                results = renderer.render_request(*request_of(record, api))
            except RenderError as error:
                failed += 1
                report(record, error.message)
                _emit(_failure(record, error, form))
                continue
            for rendered in results:
                for code, message in () if form == "json" else rendered.warnings:
                    report(record, f"warning: {code}: {message}")
                alone = record.alone and len(results) == 1
                _emit(_show(renderer, rendered, record, form, alone))
    if not seen:
        raise SetupError("the input holds no request")
    if failed and seen > 1:
        click.echo(f"{failed} of {seen} requests failed", err=True)
    sys.exit(1 if failed else 0)


def _size(file: BinaryIO) -> int | None:
    if not file.seekable():
        return None
    start, end = file.tell(), file.seek(0, 2)
    file.seek(start)
    return end - start


def _failure(record: "Record", error: RenderError, form: str) -> str:
    """Keeps the lines of the output in step with the requests."""
    if form == "json":
        details = {"message": error.message, "param": error.param}
        return json.dumps({"line": record.line, "error": details}) + "\n"
    return "null\n" if form == "ids" else ""


def _show(
    renderer: "Renderer", rendered: "Rendered", record: "Record", form: str, alone: bool
) -> str:
    if form == "ids":
        return f"{rendered.token_ids}\n"
    if form == "json":
        fields = {
            "line": record.line,
            "token_ids": rendered.token_ids,
            "prompt_text": rendered.text,
            "fingerprint": rendered.fingerprint,
            "date": rendered.date.isoformat(),
            "warnings": [notice.to_json() for notice in rendered.warnings],
        }
        return json.dumps(fields) + "\n"
    terminal = sys.stdout.isatty()
    if form == "tokens":
        text = _token_view(renderer, rendered.token_ids, coloured=terminal)
    else:
        text = rendered.text or renderer.tokenizer.decode(rendered.token_ids)
        text = _printable(text) if terminal else text
    if not alone:
        return f"==> {record.where}: {len(rendered.ids)} tokens <==\n{text}\n"
    return text + "\n" if terminal or form == "tokens" else text


def _token_view(renderer: "Renderer", token_ids: list[int], *, coloured: bool) -> str:
    added = renderer.tokenizer.added_tokens
    shown = []
    for token_id, shade in zip(token_ids, cycle((24, 94, 22, 53)), strict=False):
        piece = _printable(renderer.tokenizer.piece(token_id)).replace("\n", "↵\n")
        control = token_id in added and added[token_id].content in renderer.control_tokens
        if coloured:
            lines = (
                line and click.style(line, fg=231, bg=160 if control else shade, bold=control)
                for line in piece.split("\n")
            )
            shown.append("\n".join(lines))
        else:
            shown.append(f"⟦{piece}⟧" if control else piece)
    return ("" if coloured else "│").join(shown)


def _printable(text: str) -> str:
    """A prompt must not be able to drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _emit(text: str) -> None:
    sys.stdout.buffer.write(text.encode(errors="replace"))
    sys.stdout.buffer.flush()
