"""Flags, their variables, and the page that lists them.

`python -m tests.cli.test_flags` writes the page again.
"""

from dataclasses import dataclass
from typing import Literal

import click
import pytest
from click.testing import CliRunner

from render_serve.cli.flags import flags, gather
from render_serve.cli.main import root
from render_serve.protocol.flags import byte_size, option
from tests.support.data import ROOT

PAGE = ROOT / "docs/flags.md"
INTRO = """\
# Flags

Each flag can be set as a variable: `--max-body-size` is `RENDER_SERVE_MAX_BODY_SIZE`. In a
variable, spaces separate the values of a flag that repeats. A switch has a `--no-` form. Sizes take
`k`, `m` or `g`, in powers of 1024. `render-serve MODEL` is short for `render-serve serve MODEL`.
The offline commands take the rendering flags too; see their `--help`.
"""


@dataclass(frozen=True)
class Sample:
    size: int = option(1, "", parse=byte_size)
    side: Literal["left", "right"] = option("left", "")
    cache: bool = option(True, "")
    url: tuple[str, ...] = option((), "")
    count: int | None = option(None, "")


def parse(args, env=None):
    @click.command()
    @flags(Sample)
    def command(**values):
        return gather(Sample, values)

    return CliRunner().invoke(command, args, env=env, standalone_mode=False)


def test_flags_outrank_variables_which_outrank_defaults():
    assert parse([]).return_value == Sample()
    env = {"RENDER_SERVE_SIZE": "2k", "RENDER_SERVE_CACHE": "0", "RENDER_SERVE_URL": "a b"}
    assert parse([], env).return_value == Sample(size=2048, cache=False, url=("a", "b"))
    given = parse(["--size", "1.5MiB", "--cache", "--url", "c", "--count", "3"], env).return_value
    assert given == Sample(size=3 << 19, url=("c",), count=3)


@pytest.mark.parametrize("args", [["--size", "big"], ["--side", "up"], ["--count", "x"]])
def test_a_bad_value_names_its_flag(args):
    message = parse(args).exception.format_message()
    assert all(word in message for word in args)


@pytest.mark.parametrize("key", [" ", "sésame", "open\nsesame"])
def test_a_key_that_no_client_could_send_is_refused_and_not_shown(key):
    result = CliRunner().invoke(root, ["model", "--api-key", key])
    assert "'--api-key': a key must be printable ASCII" in result.output
    assert "same" not in result.output


def test_version():
    assert "0.1.0" in CliRunner().invoke(root, ["--version"]).output


def flags_page():
    rows = {}
    for name in ("serve", "router", "worker", "up"):
        command = root.get_command(None, name)
        for flag in command.params:
            if isinstance(flag, click.Option):
                text, _, default = flag.help.partition("  [default: ")
                value = "" if flag.is_flag else " " + flag.make_metavar(click.Context(command))
                row = f"| `{flag.opts[0]}{value.replace('|', ',')}` | {default[:-1]} | {text} |"
                rows.setdefault(row, []).append(f"`{name}`")
    sections = {}
    for row, names in rows.items():
        sections.setdefault(", ".join(names), []).append(row)
    head = "| Flag | Default | Meaning |\n|---|---|---|\n"
    tables = [
        f"\n## {names}\n\n{head}" + "\n".join(rows) + "\n" for names, rows in sections.items()
    ]
    return INTRO + "".join(tables)


def test_the_flags_page_is_current():
    assert PAGE.read_text() == flags_page(), "run: python -m tests.cli.test_flags"


if __name__ == "__main__":
    PAGE.write_text(flags_page())
