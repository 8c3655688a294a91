import asyncio
import json
import logging

import httpx
import pytest
from fastapi import APIRouter

from render_serve.api.app import create_app
from render_serve.api.context import current_trace
from render_serve.api.logs import LineFormatter
from render_serve.api.options import ServerOptions
from render_serve.api.service import Service
from render_serve.protocol.worker import TRUNCATE_PATH

PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def connect(smol):
    routes, entered, release = APIRouter(), asyncio.Event(), asyncio.Event()

    @routes.get("/trace")
    @routes.get(TRUNCATE_PATH)
    async def trace():
        return current_trace()

    @routes.get("/hold")
    async def hold():
        entered.set()
        await release.wait()

    @routes.get("/bug")
    async def bug(prompt: str):
        raise KeyError(prompt)

    def connect(**options):
        service = Service(
            role="worker",
            model_names=["m"],
            manifest=smol.fingerprint,
            options=ServerOptions(**options),
        )
        transport = httpx.ASGITransport(create_app(service, [routes]))
        return httpx.AsyncClient(transport=transport, base_url="http://test")

    connect.entered, connect.release = entered, release
    return connect


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/health", {}, 200),
        ("/ready", {}, 200),
        ("/metrics", {}, 401),
        ("/openapi.json", {}, 401),
        ("/uix", {}, 401),
        ("/server_info", {"x-api-key": "wrong"}, 401),
        ("/server_info", {"authorization": "Basic user"}, 401),
        ("/server_info", {"x-api-key": "user"}, 200),
        ("/server_info", {"authorization": "bearer user"}, 200),
        ("/server_info", {"authorization": "Bearer admin"}, 200),
        (TRUNCATE_PATH, {}, 401),
        (TRUNCATE_PATH, {"x-api-key": "user"}, 403),
        ("/_resource_governor/truncate", {"x-api-key": "user"}, 403),
        (TRUNCATE_PATH, {"x-api-key": "admin"}, 200),
    ],
)
async def test_keys(connect, path, headers, status):
    reply = await connect(api_key="user", admin_key="admin").get(path, headers=headers)
    assert reply.status_code == status


@pytest.mark.parametrize("path", ["/health", "/ready"])
async def test_health_checks_may_use_head(connect, path):
    assert (await connect(api_key="user").head(path)).status_code == 200


async def test_an_admin_key_alone_guards_only_cache_control(connect):
    client = connect(admin_key="admin")
    assert (await client.get("/server_info")).status_code == 200
    assert (await client.get(TRUNCATE_PATH)).status_code == 403


async def test_errors_take_the_shape_of_the_dialect(connect):
    client = connect(api_key="user")
    assert (await client.post("/v1/messages")).json()["type"] == "error"
    missing = await client.post("/v1/nothing", headers={"x-api-key": "user"})
    assert missing.status_code == 404
    assert "POST /v1/nothing" in missing.json()["error"]["message"]


async def test_trace_headers_are_kept_only_when_well_formed(connect):
    good = {"x-request-id": "job-7", "traceparent": PARENT, "tracestate": "a=b"}
    reply = await connect().get("/trace", headers=good)
    assert (reply.json(), reply.headers["x-request-id"]) == (good, "job-7")
    reply = await connect().get("/trace", headers={"x-request-id": "a\tb", "traceparent": "x"})
    assert reply.json() == {"x-request-id": reply.headers["x-request-id"]}
    assert reply.headers["x-request-id"].isalnum()


async def test_a_full_server_sheds_requests_but_stays_visible(connect):
    client = connect(max_requests=1)
    held = asyncio.create_task(client.get("/hold"))
    await connect.entered.wait()
    shed = await client.get("/trace")
    assert (shed.status_code, shed.headers["retry-after"]) == (429, "1")
    assert "--max-requests" in shed.text
    assert "render_serve_requests_in_flight 1.0" in (await client.get("/metrics")).text
    connect.release.set()
    await held
    assert (await client.get("/trace")).status_code == 200


@pytest.mark.parametrize("as_json", [True, False])
async def test_callers_text_cannot_break_or_leak_into_logs(connect, caplog, as_json):
    caplog.set_level(logging.INFO, "render_serve")
    caplog.handler.setFormatter(LineFormatter(as_json=as_json))
    await connect().get("/a%0AERROR%20forged%1B[2J", headers={"x-request-id": "job-7"})
    (line,) = caplog.handler.stream.getvalue().splitlines()
    assert "job-7" in line
    assert line.isprintable()
    if as_json:
        assert json.loads(line)["path"] == "/a\nERROR forged\x1b[2J"
    private = "my diary"
    reply = await connect().get("/bug", params={"prompt": private})
    assert reply.status_code == 500
    assert "KeyError" in caplog.text
    assert private not in caplog.text + reply.text
