"""The llama.cpp adapter against a real llama-server."""

import json
import os
import shutil
import subprocess
import sys

import httpx
import pytest

from render_serve.protocol.engine import StructuredOutputs
from tests.support.data import ROOT, SMOL, model_folder
from tests.support.fleet import ids_request, tokens_of, until
from tests.support.processes import free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = os.environ.get("RENDER_SERVE_TEST_LLAMA_SERVER") or shutil.which("llama-server")
    if not program:
        pytest.skip("needs llama-server, on PATH or in RENDER_SERVE_TEST_LLAMA_SERVER")
    pytest.importorskip("gguf")
    weights, port = tmp_path_factory.mktemp("gguf") / "smol.gguf", free_port()
    export = [sys.executable, ROOT / "benchmarks/gguf_export.py", model_folder(SMOL, True), weights]
    subprocess.run(export, check=True)
    flags = f"--host 127.0.0.1 --port {port} --alias m -c 4096 -np 1 -t 1 --jinja --metrics"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "-m", weights, *flags.split()], **quiet) as process:
        yield f"http://127.0.0.1:{port}"
        process.kill()


async def test_it_is_probed_and_generates_from_ids_what_it_would_from_text(server, fleet, smol):
    router = await fleet.route(server, health_interval=0.5, max_retries=0)
    await until(lambda: router.health().ready)
    (row,) = fleet.rows()
    assert (row["engine"], row["grade"]) == ("llama.cpp", "probed")
    assert row["features"]["text"], row["explanation"]
    assert row["features"]["chat"], row["explanation"]
    decode = smol.tokenizer.decode

    async with httpx.AsyncClient(base_url=server, timeout=200) as client:
        request = fleet.chat("Name the capital of France.", sampling={"temperature": 0})
        body = json.loads(request.origin.body) | {"temperature": 0, "max_tokens": 6}
        direct = (await client.post("/v1/chat/completions", json=body)).json()
        deltas = [delta async for delta in await router.generate(request)]
        tokens = [token for delta in deltas for token in delta.token_ids]
        assert decode(tokens) == direct["choices"][0]["message"]["content"]
        assert deltas[-1].finish_reason == "length"
        assert deltas[-1].cached_tokens > 20

    async def generate(limit, **sampling):
        sampling = {"temperature": 0, **sampling}
        return await tokens_of(
            await router.generate(ids_request(request.token_ids, limit, sampling))
        )

    assert await generate(20, stop_token_ids=(tokens[2],)) == tokens[:3]
    assert (await generate(40))[-1] in smol.eos_token_ids
    shape = StructuredOutputs(json={"const": "é🦜龘"})
    assert (
        json.loads(decode(await generate(30, structured_outputs=shape), skip_special_tokens=True))
        == "é🦜龘"
    )
