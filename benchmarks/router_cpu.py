"""The router's CPU time beside smg's, for a next turn, a short request and a streamed token.

python -m benchmarks.router_cpu --smg PATH [--checkout DIR] [--keep] [CASE...]

Each router has default flags and the first core. They take turns before one stand-in for vLLM,
which shares the last core with the client. Ours sends it token IDs, and smg passes text through.
A figure is all the CPU time of a process while it has its turn, live re-checks included.
"""

import argparse
import asyncio
import contextlib
import json
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.render_bench.servers import RENDER_SERVE, Server, hardware, pin_client, start
from benchmarks.routing_fakes import SteppingVllm, instant_workers
from render_serve.bench.render_workloads import Request, Workloads
from tests.support.data import GRANITE, ROOT
from tests.support.processes import free_port

CHAT = "/v1/chat/completions"
TOKENS = 100  # In each stream of the cases that count tokens.
CLOCK = "It is 12:{n:02}. {text}"
REMINDER = "{text} Remember to keep your list of tasks up to date."  # The next turn takes it off.


class Contestant(NamedTuple):
    server: Server
    session: aiohttp.ClientSession
    is_ours: bool

    def cpu_s(self) -> float:
        """Of all its threads, to the nanosecond. This is Linux's `clock_getcpuclockid`."""
        return time.clock_gettime(~self.server._process.pid << 3 | 2)

    async def post(self, body: bytes, path: str = CHAT, mode: str = "tokens") -> int:
        """How many events came back."""
        async with self.session.post(self.server.url + path, data=body) as reply:
            data = await reply.read()
        if reply.status != 200 or b'"error":{' in data:
            raise SystemExit(f"{self.server.url} answered {reply.status}: {data[-300:]!r}")
        if self.is_ours and (used := reply.headers["x-render-mode"]) != mode:
            raise SystemExit(f"{self.server.url} sent the worker {used}, and not {mode}")
        return data.count(b"\n\n")


class Tally(NamedTuple):
    cpu_s: float = 0.0
    units: int = 0  # Requests, or tokens.
    events: int = 0

    def plus(self, other: "Tally", sign: int = 1) -> "Tally":
        return Tally(*(a + sign * b for a, b in zip(self, other, strict=True)))


def streamed(body: bytes, tokens: int, **fields: object) -> bytes:
    return json.dumps(json.loads(body) | {"stream": True, "max_tokens": tokens} | fields).encode()


async def one_by_one(requests: list[Request], router: Contestant) -> Tally:
    """Each reply has one token, so that this is the cost of the request."""
    tally = Tally()
    for request in requests:
        before = router.cpu_s()
        events = await router.post(streamed(request.body, 1))
        await asyncio.sleep(0.002)  # What it does after a reply counts too.
        if request.timed:
            tally = tally.plus(Tally(router.cpu_s() - before, 1, events))
    return tally


def rewritten(requests: list[Request], at: int, form: str) -> list[Request]:
    """Every turn breaks the cache: `form` gets the `text` of message `at`, and the turn's `n`."""
    changed = []
    for n, request in enumerate(requests):
        body = json.loads(request.body)
        body["messages"][at]["content"] = form.format(text=body["messages"][at]["content"], n=n)
        changed.append(request._replace(body=json.dumps(body).encode()))
    return changed


async def in_conversation(requests: list[Request], router: Contestant) -> Tally:
    """As `one_by_one`, but each turn holds the router's own reply to the one before."""
    tally, body = Tally(), json.loads(requests[0].body) | {"max_tokens": 1}
    for number, request in enumerate(requests):
        data, before = json.dumps(body).encode(), router.cpu_s()
        async with router.session.post(router.server.url + CHAT, data=data) as reply:
            message = (await reply.json())["choices"][0]["message"]
        await asyncio.sleep(0.002)
        if number and reply.headers.get("x-render-kept", "kept") != "kept":
            raise SystemExit(
                f"{router.server.url} kept no tokens: {reply.headers['x-render-kept']}"
            )
        if number > 1:  # By then the router knows the conversation.
            tally = tally.plus(Tally(router.cpu_s() - before, 1))
        news = f"{number}: {json.loads(request.body)['messages'][-1]['content']}"
        body["messages"] += [message, {"role": "user", "content": news}]
    return tally


async def at_once(requests: list[Request], router: Contestant, form: str = "token") -> Tally:
    """The difference between long replies and those of one token. smg always streams chats."""
    path, mode, fields = CHAT, "tokens", {}
    if router.is_ours and form == "messages":
        path, fields = "/v1/messages", {"messages": [{"role": "user", "content": "Write."}]}
    elif router.is_ours and form == "responses":
        path, fields = "/v1/responses", {"input": "Write.", "messages": None}
    elif router.is_ours and form == "relayed":  # vLLM cannot be asked for these with IDs.
        mode, fields = "text", {"logprobs": True, "logprobs_mode": "processed_logprobs"}

    async def run(tokens: int) -> Tally:
        limit = {"max_output_tokens": tokens} if "input" in fields else {}
        bodies = [streamed(request.body, tokens, **fields, **limit) for request in requests]
        before = router.cpu_s()
        events = await asyncio.gather(*(router.post(body, path, mode) for body in bodies))
        return Tally(router.cpu_s() - before, tokens * len(bodies), sum(events))

    short = await run(1)
    return (await run(TOKENS + 1)).plus(short, -1)


def cases(args: argparse.Namespace) -> dict[str, Callable[[], Callable]]:
    """Each makes one round's requests, which all contestants get."""
    loads = Workloads("m", 0)
    return {
        "next": lambda: partial(one_by_one, loads.next_turn(20)),
        "clock": lambda: partial(one_by_one, rewritten(loads.next_turn(20), 0, CLOCK)),
        "reminder": lambda: partial(one_by_one, rewritten(loads.next_turn(20), -1, REMINDER)),
        "reply": lambda: partial(in_conversation, loads.next_turn(20)),
        "short": lambda: partial(one_by_one, loads.short(30)),
        "cold": lambda: partial(one_by_one, loads.cold(10)),
        **{
            form: lambda form=form: partial(at_once, loads.short(args.streams), form=form)
            for form in ("token", "messages", "responses", "relayed")
        },
    }


async def race(args: argparse.Namespace, servers: dict[str, Server]) -> None:
    async with aiohttp.ClientSession(headers={"content-type": "application/json"}) as session:
        routers = {name: Contestant(s, session, name != "smg") for name, s in servers.items()}
        for router in routers.values():
            await until_ready(router)
        print("| Case | Router | CPU, µs | Over smg's | Events |\n|---|---|---|---|---|")
        makers = cases(args)
        for case in args.cases:
            totals = dict.fromkeys(routers, Tally())
            for number in range(args.rounds + 1):
                run = makers[case]()
                for name in list(routers)[:: 1 if number % 2 else -1]:
                    tally = await run(routers[name])
                    if number:  # The first round only warms them.
                        totals[name] = totals[name].plus(tally)
            each = {name: total.cpu_s / total.units for name, total in totals.items()}
            for name, total in totals.items():
                ratio = f"{each[name] / each['smg']:.2f}x" if "smg" in each else ""
                events = total.events / total.units
                print(f"| {case} | {name} | {each[name] * 1e6:.1f} | {ratio} | {events:.2f} |")


async def until_ready(router: Contestant) -> None:
    url = router.server.url + ("/ready" if router.is_ours else "/readiness")
    async with asyncio.timeout(60):
        while True:
            async with router.session.get(url) as reply:
                if reply.status == 200:
                    return
            await asyncio.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    forms = "next, short and token (the default); also reply, cold, clock, reminder, messages, "
    forms += "responses and relayed"
    parser.add_argument("cases", nargs="*", default=["next", "short", "token"], help=forms)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--smg", help="the path of smg's program")
    parser.add_argument("--checkout", help="another source tree, whose router runs too")
    parser.add_argument("--keep", action="store_true", help="run --keep-sampled-tokens too")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--streams", type=int, default=16, help="at once, where tokens are counted")
    parser.add_argument("--rate", type=float, default=100, help="tokens a second in each stream")
    args = parser.parse_args()
    print(hardware())
    pin_client()
    with contextlib.ExitStack() as stack:
        kind = partial(SteppingVllm, rate=args.rate)
        (worker,) = stack.enter_context(instant_workers(args.model, 1, kind))
        ours = [*RENDER_SERVE, "router", args.model, "--served-model-name=m", f"--worker={worker}"]
        servers = {
            name: stack.enter_context(start(ours, PYTHONPATH=str(tree), PYTHONSAFEPATH="1"))
            for name, tree in {"ours": ROOT, "checkout": args.checkout}.items()
            if tree
        }
        if args.keep:
            servers["keep"] = stack.enter_context(start([*ours, "--keep-sampled-tokens"]))
        if args.smg:
            smg = [args.smg, "launch", "--host=127.0.0.1", "--prometheus-host=127.0.0.1"]
            smg += [f"--prometheus-port={free_port()}", "--policy=cache_aware", "--backend=vllm"]
            smg += ["--disable-tokenizer-autoload", "--worker-urls", worker]
            servers["smg"] = stack.enter_context(start(smg))
        uvloop.run(race(args, servers))


if __name__ == "__main__":
    main()
