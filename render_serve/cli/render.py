"""`render-serve render MODEL [FILE]`: renders requests offline."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from render_serve.cli.flags import flags, gather
from render_serve.protocol.errors import ContextOverflow, RenderError, SetupError
from render_serve.render.options import RenderOptions

if TYPE_CHECKING:
    from render_serve.cli.request_files import Record
    from render_serve.pipeline.renderer import Renderer
    from render_serve.protocol.rendered import Rendered

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SHOWN = 10
_COLUMNS = 32


@click.command("render")
@click.argument("model")
@click.argument("file", type=click.File("rb"), default="-")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "ids", "tokens", "json"]),
    envvar="RENDER_SERVE_FORMAT",
    help="The prompt, its IDs, a view of its tokens, or a JSON line with all that is known."
    "  [default: text, or json for masks]",
)
@click.option(
    "--return-assistant-tokens-mask",
    "masked",
    is_flag=True,
    envvar="RENDER_SERVE_RETURN_ASSISTANT_TOKENS_MASK",
    help="Read FILE as a data set of conversations, and give each one's loss mask and spans.",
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
def command(
    model: str, file: BinaryIO, form: str | None, masked: bool, api: str, **values: Any
) -> None:
    """Render requests from a JSON or JSON Lines FILE, or from standard input.

    A bad request is reported with its line number, the rest go on, and the exit status is 1.
    """
    from tqdm import tqdm

    from render_serve.cli.data_sets import sample_of, write_row
    from render_serve.cli.request_files import read_requests, request_of
    from render_serve.dialects.registry import DIALECTS
    from render_serve.pipeline.renderer import Renderer
    from render_serve.render.loading.model_files import load_model_files
    from render_serve.render.renderer import utc_today

    if api not in (names := ["auto", *(dialect.name for dialect in DIALECTS.values())]):
        raise click.BadParameter(f"{api!r} is not one of {', '.join(names)}", param_hint="--api")
    form = form or ("json" if masked else "text")
    if masked and form not in ("json", "tokens"):
        raise click.BadParameter("only json and tokens can show a mask", param_hint="--format")
    if masked and api == "completions":
        raise click.BadParameter("a mask needs conversations", param_hint="--api")
    if file.isatty():
        raise SetupError("give a FILE, or pipe requests to standard input")
    options = gather(RenderOptions, values)
    renderer = Renderer(load_model_files(model, options.revision), options)
    today, tally, as_rows = options.date or utc_today(), _Tally(form), masked and form == "json"
    # On a terminal, the results themselves show the progress.
    hidden = sys.stdout.isatty() or not sys.stderr.isatty()
    with tqdm(total=_size(file), unit="B", unit_scale=True, delay=1, disable=hidden) as bar:
        for index, record in enumerate(read_requests(file, bar.update)):
            try:
                if masked:
                    sample = sample_of(record, api)
                    tally.skip(sample.unread)
                    results = sample.render(renderer)
                else:
                    results = renderer.render_request(*request_of(record, api))
            except RenderError as error:
                remarks = tally.failure(record, error)
                _emit(
                    write_row(index, record.line, error, today)
                    if as_rows
                    else _failure(record, error, form)
                )
            else:
                remarks = tally.success(record, results)
                alone = record.alone and len(results) == 1
                for rendered in results:
                    if as_rows:
                        _emit(write_row(index, record.line, rendered, today))
                    else:
                        _emit(_show(renderer, rendered, record, form, alone))
            for remark in remarks:
                bar.write(_one_line(remark), sys.stderr)
    if not tally.seen:
        raise SetupError("the input holds no request")
    for remark in tally.summary():
        click.echo(_one_line(remark), err=True)
    sys.exit(1 if tally.failed else 0)


class _Tally:
    """Chooses what goes to standard error: the first few of each kind, and then their totals."""

    def __init__(self, form: str) -> None:
        self._is_in_output = form == "json"
        self.seen = self.failed = self._too_long = 0
        self._warned: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._unread: dict[str, None] = {}

    def skip(self, columns: Sequence[str]) -> None:
        self._unread |= dict.fromkeys(columns[: _COLUMNS - len(self._unread)])

    def failure(self, record: "Record", error: RenderError) -> list[str]:
        self.seen += 1
        self.failed += 1
        self._too_long += isinstance(error, ContextOverflow)
        is_shown = self.failed <= _SHOWN or not self._is_in_output
        return [f"{record.where}: {error.message}"] if is_shown else []

    def success(self, record: "Record", results: Sequence["Rendered"]) -> list[str]:
        self.seen += 1
        notices = [notice for rendered in results for notice in rendered.warnings]
        self._warned.update(dict.fromkeys((notice.code for notice in notices), 1))
        remarks = []
        for code, message in notices:
            self._first.setdefault(code, f"{record.where}: {message}")
            if self._warned[code] <= _SHOWN and not self._is_in_output:
                remarks.append(f"{record.where}: warning: {code}: {message}")
        return remarks

    def summary(self) -> Iterator[str]:
        if self._unread:
            yield f"columns that were not read: {', '.join(name[:80] for name in self._unread)}"
        if self.seen == 1:
            return
        for code, count in self._warned.most_common():
            first = self._first[code]
            yield f"warning: {code} in {count} of {self.seen} requests, first at {first}"
        if self.failed:
            long = f", {self._too_long} of them too long (--max-model-len none lifts the limit)"
            yield f"{self.failed} of {self.seen} requests failed{long if self._too_long else ''}"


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
    from render_serve.dialects.image_spans import write_image_spans
    from render_serve.dialects.training import write_mask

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
            **write_mask(rendered),
        }
        if rendered.images:
            fields["images"] = write_image_spans(rendered.images)
        return json.dumps(fields) + "\n"
    terminal = sys.stdout.isatty()
    if form == "tokens":
        text = _token_view(renderer, rendered, coloured=terminal)
    else:
        text = rendered.text or renderer.tokenizer.decode(rendered.token_ids)
        text = _printable(_abridged(text, renderer, rendered)) if terminal else text
    if not alone:
        mask = rendered.assistant_tokens_mask
        learnt = "" if mask is None else f", {sum(mask)} in the mask"
        return f"==> {record.where}: {len(rendered.ids)} tokens{learnt} <==\n{text}\n"
    return text + "\n" if terminal or form == "tokens" else text


def _abridged(text: str, renderer: "Renderer", rendered: "Rendered") -> str:
    """An image's run of one token would fill the screen."""
    if not rendered.images:
        return text
    token = renderer.tokenizer.piece(rendered.images[0].embed_id)
    runs = f"(?:{re.escape(token)}){{2,}}"
    return re.sub(runs, lambda run: f"{token}({len(run[0]) // len(token)} times)", text)


def _pieces(renderer: "Renderer", rendered: "Rendered") -> Iterator[tuple[int, int, str, bool]]:
    """Each token's or image's start, end and text, and whether it is a control token or image."""
    added, ids, at = renderer.tokenizer.added_tokens, rendered.token_ids, 0
    images = {image.start: image for image in rendered.images}
    while (start := at) < len(ids):
        if image := images.get(start):
            at, size = image.end, f"{image.file.width}x{image.file.height}"
            yield start, at, f"image: {at - start} tokens, {size}, {image.file.digest[:12]}", True
        else:
            token_id, at = ids[start], start + 1
            control = token_id in added and added[token_id].content in renderer.control_tokens
            yield start, at, renderer.tokenizer.piece(token_id), control


def _token_view(renderer: "Renderer", rendered: "Rendered", *, coloured: bool) -> str:
    """What a mask leaves out is grey. Without colour, what it holds stands between ⟪ and ⟫."""
    mask, shown = rendered.assistant_tokens_mask, []
    for (i, end, text, control), shade in zip(_pieces(renderer, rendered), cycle((24, 94, 22, 53))):
        piece = _printable(text).replace("\n", "↵\n")
        if coloured:
            fg, bg = 231, 160 if control else shade
            if mask and not mask[i]:
                fg, bg = 247, (235, 238)[i % 2]
            lines = (
                line and click.style(line, fg=fg, bg=bg, bold=control) for line in piece.split("\n")
            )
            shown.append("\n".join(lines))
        else:
            piece = f"⟦{piece}⟧" if control else piece
            if mask and mask[i]:
                opens, closes = i == 0 or not mask[i - 1], mask[end : end + 1] != [1]
                piece = "⟪" * opens + piece + "⟫" * closes
            shown.append(piece)
    return ("" if coloured else "│").join(shown)


def _printable(text: str) -> str:
    """A prompt must not be able to drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _one_line(remark: str) -> str:
    return _printable(" ".join(remark.split()))


def _emit(data: str | bytes) -> None:
    sys.stdout.buffer.write(data.encode(errors="replace") if isinstance(data, str) else data)
    sys.stdout.buffer.flush()
