import asyncio
import json
import logging

import httpx
import pytest
from fastapi import APIRouter

from render_serve.api.app import create_app
from render_serve.api.logs import LineFormatter, current_trace, trace_headers
from render_serve.api.server_options import ServerOptions
from render_serve.api.service import Service
from render_serve.pipeline.model import ModelIdentity
from render_serve.protocol.errors import RenderError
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

    @routes.get("/refuse")
    async def refuse(param: str):
        raise RenderError("no", param=param)

    def connect(**options):
        service = Service(
            role="worker",
            models=[ModelIdentity(["m"], smol.fingerprint)],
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
    for path in ("/health", "/server_info", "/v1/models", "/v1/models/m"):
        assert (await client.get(path)).status_code == 200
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


@pytest.mark.parametrize(
    ("param", "logged"),
    [
        ("messages[2].content[0].text", "messages[2].content[0].text"),
        ("sampling_params.structured_outputs.json", "sampling_params.structured_outputs.json"),
        ("response_format.json_schema.schema.SECRET.type", "response_format.json_schema.schema"),
        ("tools[1].function.parameters.name", "tools[1].function.parameters"),
        ("chat_template_kwargs.messages[123]", "chat_template_kwargs"),
        ("logit_bias[123]", "logit_bias"),
        ("messages[0].content_SECRET", "messages[0]"),
        ("SECRET from a worker", None),
    ],
)
async def test_only_our_own_field_names_are_logged(connect, caplog, param, logged):
    caplog.set_level(logging.INFO, "render_serve")
    reply = await connect().get("/refuse", params={"param": param})
    assert reply.json()["error"]["param"] == param
    assert caplog.records[-1].fields.get("param") == logged


@pytest.mark.parametrize("debug", [False, True])
async def test_libraries_do_not_quote_a_request_in_the_log(caplog, debug):
    caplog.handler.setFormatter(LineFormatter(as_json=True, debug=debug))

    async def in_a_request():
        trace_headers.set({"x-request-id": "job-7"})
        logging.getLogger("some.library").warning("cannot read %s", "SECRET")

    await asyncio.create_task(in_a_request())
    asyncio.get_running_loop().call_soon(int, "SECRET")
    await asyncio.sleep(0)
    logging.getLogger("some.library").warning("starting up")
    lines = caplog.text.splitlines()
    assert ["SECRET" in line for line in lines] == [debug, debug, False]
    assert "starting up" in lines[-1]
