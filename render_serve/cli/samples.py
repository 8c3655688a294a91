"""`render-serve samples PATH...`: turns what a router recorded into training samples."""

import sys
import tempfile
from pathlib import Path

import click

from render_serve.protocol.errors import SetupError

_MOST_REPORTED = 20  # One damaged line takes every line that builds on it along.


@click.command("samples")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def command(paths: tuple[Path, ...]) -> None:
    """Write one JSON line for each trajectory in the folders or files of `router --record`.

    A damaged line is reported with its number, the rest go on, and the exit status is 1.
    """
    try:
        failed = _write_samples(paths)
    except BrokenPipeError:
        raise  # click ends quietly, as for `| head`.
    except OSError as error:
        raise SetupError(str(error)) from error
    if failed:
        click.echo(f"lines that could not be read: {failed}", err=True)
        sys.exit(1)


def _write_samples(paths: tuple[Path, ...]) -> int:
    import msgspec
    from tqdm import tqdm

    from render_serve.records.prefix_tree import Spill
    from render_serve.records.reader import find_files, read_file
    from render_serve.records.trajectories import Trajectories

    files = find_files(paths)
    size, failed = sum(path.stat().st_size for path in files), 0
    # On a terminal, the results themselves show the progress.
    shown = {"delay": 1, "disable": sys.stdout.isatty() or not sys.stderr.isatty()}
    with tempfile.TemporaryFile() as file:
        trajectories = Trajectories(Spill(file))
        with tqdm(desc="reading", total=size, unit="B", unit_scale=True, **shown) as bar:
            for path in files:
                for message, is_torn in read_file(path, trajectories, bar.update):
                    failed += not is_torn
                    if is_torn or failed <= _MOST_REPORTED:
                        bar.write(f"warning: {message}" if is_torn else message, sys.stderr)
        count, samples = trajectories.join()
        for sample in tqdm(samples, desc="writing", total=count, unit=" samples", **shown):
            sys.stdout.buffer.write(msgspec.json.encode(sample) + b"\n")
    sys.stdout.buffer.flush()
    return failed
