"""Times the render service beside vLLM's two render servers and a floor, each on one core.

Published results replace those of the same suite, and leave the other suites as they were.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.render_bench import report, servers
from render_serve.bench.render import BenchOptions, compare, table_row
from render_serve.render.loading.model_files import load_model_files

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_RESULTS = Path(__file__).with_name("results.json")
_VLLM_ENV = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


def run_suite(folder: Path, tool_calls: bool, args: argparse.Namespace) -> dict[str, Any]:
    shared = [folder, "--served-model-name", "m", "--host", "127.0.0.1"]
    vllm = [*shared, "--max-model-len", 131_072, "--tool-call-parser", "hermes"]
    commands: dict[str, list[object]] = {"render-serve": [*servers.RENDER_SERVE, *shared]}
    if args.vllm_rs:
        commands["vLLM Rust"] = [args.vllm_rs, "render", *vllm]
    if args.vllm:
        quiet = ["--disable-uvicorn-access-log", "--enable-auto-tool-choice"]
        commands["vLLM Python"] = [args.vllm, "launch", "render", *vllm, *quiet]
    commands["floor"] = [sys.executable, "-m", "benchmarks.render_bench.floor"]
    # The Python server takes so long that it would leave the others with cold processor caches.
    rounds = (
        (("render-serve", "vLLM Rust", "floor"), args.requests),
        (("render-serve", "vLLM Python"), max(args.requests // 10, 10)),
    )
    rows = []
    with ExitStack() as stack:
        up = {n: stack.enter_context(servers.start(c, **_VLLM_ENV)) for n, c in commands.items()}
        ready = {n: {"seconds": s.ready_s, "mib": s.memory_mib()} for n, s in up.items()}
        for name, at_start in ready.items():
            print(f"{name}: ready in {at_start['seconds']:.2f} s, {at_start['mib']:.0f} MiB")
        for number, (wanted, requests) in enumerate(rounds):
            names = {up[name].url: name for name in wanted if name in up}
            seed = args.seed + number
            options = BenchOptions(requests=requests, tool_calls=tool_calls, seed=seed)
            print(table_row(None, 13))
            for result in compare(list(names), options) if len(names) > 1 else ():
                result = result._replace(url=names[result.url])
                print(table_row(result, 13), flush=True)
                row = result._asdict()
                rows.append({"server": row.pop("url"), "round": number, **row})
    return {"hardware": servers.hardware(), "ready": ready, "rows": rows}


def _peer(variable: str, program: str) -> str | None:
    return os.environ.get(variable) or shutil.which(program)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-rs", default=_peer("RENDER_SERVE_TEST_VLLM_RS", "vllm-rs"))
    parser.add_argument("--vllm", default=_peer("RENDER_SERVE_TEST_VLLM", "vllm"))
    parser.add_argument("--no-granite", action="store_true")
    parser.add_argument("--llama3", type=Path, help="Meta's tokenizer.model for Llama 3")
    parser.add_argument("--template", action="append", default=[], metavar="NAME=FILE")
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--publish", action="store_true", help=f"update {report.PAGE}")
    args = parser.parse_args()
    if args.template and not args.llama3:
        parser.error("--template needs --llama3")
    servers.pin_client()
    suites = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}

    def record(name: str, folder: Path, tool_calls: bool) -> None:
        print(f"\n{name}")
        suites[name] = run_suite(folder, tool_calls, args)
        if args.publish:
            rounded = json.loads(json.dumps(suites), parse_float=lambda x: round(float(x), 3))
            _RESULTS.write_text(json.dumps(rounded, indent=1) + "\n")
            report.publish(rounded)

    if not args.no_granite:
        # Its template ignores tool calls, so servers that mend that would write other prompts.
        record("Granite 3.1", load_model_files(GRANITE, None).folder, tool_calls=False)
    for name, _, template in (pair.partition("=") for pair in args.template):
        from benchmarks.render_bench.llama3 import write_folder

        with tempfile.TemporaryDirectory() as scratch:
            record(name, write_folder(args.llama3, Path(template), Path(scratch)), tool_calls=True)


if __name__ == "__main__":
    main()
