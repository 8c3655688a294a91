"""`render-serve bench render URL...`."""

import json
from typing import Any

import click

from render_serve.bench.render import BenchOptions, compare, table_row
from render_serve.cli.flags import flags, gather


@click.command("render")
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@flags(BenchOptions)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each row.")
def command(urls: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Time render servers side by side, and compare their IDs with the first one's."""
    width = max(map(len, urls))
    for row, result in enumerate(compare(urls, gather(BenchOptions, values))):
        if row == 0 and not as_json:
            click.echo(table_row(None, width))
        click.echo(json.dumps(result._asdict()) if as_json else table_row(result, width))
