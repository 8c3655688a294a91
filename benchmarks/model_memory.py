"""The render service's resident memory, by the number of models and of tokenizers."""

import argparse
import shutil
import tempfile
from pathlib import Path

import httpx
import psutil

from tests.support.data import GRANITE, SMOL, model_folder
from tests.support.processes import Server


def resident_mib(folders: list[Path]) -> float:
    """After each model has rendered one short chat."""
    added = [f"--add-model={folder}" for folder in folders[1:]]
    with Server(folders[0], *added) as server:
        for folder in folders:
            body = {"model": str(folder), "messages": [{"role": "user", "content": "Hi"}]}
            httpx.post(f"{server.url}/v1/chat/completions/render", json=body).raise_for_status()
        return float(psutil.Process(server.process.pid).memory_info().rss / (1 << 20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--other", default=SMOL, help="A model with another tokenizer.")
    args = parser.parse_args()
    print("| Models | Tokenizers | Resident memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        copies = [
            shutil.copytree(
                model_folder(args.model),
                Path(root, str(i)),
                ignore=shutil.ignore_patterns("*.safetensors"),
            )
            for i in range(8)
        ]
        rows = [(copies[:count], 1) for count in (1, 2, 8)]
        for folders, tokenizers in (*rows, ([copies[0], model_folder(args.other)], 2)):
            print(
                f"| {len(folders)} | {tokenizers} | {resident_mib(folders):.0f} MiB |", flush=True
            )


if __name__ == "__main__":
    main()
