"""The least that a FastAPI render route can do: parse the body, and return canned IDs."""

import functools
import sys

import orjson
import uvicorn
from fastapi import FastAPI, Request, Response

app = FastAPI()


@functools.cache
def _reply(tokens: int) -> bytes:
    return orjson.dumps({"token_ids": [i * 7919 % 20_000 for i in range(tokens)]})


@app.post("/v1/chat/completions/render")
async def render(request: Request) -> Response:
    is_long = "tools" in orjson.loads(await request.body())
    return Response(_reply(40_000 if is_long else 130), media_type="application/json")


@app.get("/health")
async def health() -> Response:
    return Response()


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[-1]), log_level="warning", timeout_keep_alive=95)
