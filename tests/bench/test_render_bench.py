"""`render-serve bench render`, against real servers."""

import itertools
import json
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from benchmarks.render_bench import plot
from render_serve.bench import render
from render_serve.bench.render import BenchOptions, compare
from render_serve.bench.render_client import Answer
from render_serve.bench.render_workloads import Request, Workloads
from render_serve.cli.bench import time_renders as command
from render_serve.protocol.errors import SetupError
from tests.support.data import GRANITE, model_folder
from tests.support.processes import Server

NAMES = ("short", "cold", "opening", "next", "agent", "messages", "responses")


@pytest.fixture(scope="module")
def urls():
    folder = model_folder(GRANITE)
    usual = Server(folder, "--api-key", "k")
    odd = Server(folder, "--chat-template", "{{ messages[-1].content }}")
    try:
        yield usual.wait().url, odd.wait().url
    finally:
        usual.stop()
        odd.stop()


def test_it_reports_each_server_and_whether_the_ids_agree(urls):
    arguments = [urls[0], urls[0] + "/v1", urls[1], "--requests", "2", "--messages", "6"]
    run = CliRunner().invoke(command, [*arguments, "--api-key", "k", "--json"])
    rows = [json.loads(line) for line in run.output.splitlines()]
    assert [row["workload"] for row in rows] == [name for name in NAMES for _ in range(3)]
    assert [row["same_ids"] for row in rows] == [10, 10, 0] + [2, 2, 0] * 6
    assert not any(row["as_chat"] for row in rows)
    assert all(0 < row["median_ms"] <= row["p99_ms"] and row["requests_per_s"] for row in rows)


def test_the_table(urls):
    run = CliRunner().invoke(command, [urls[1], "--requests", "1", "--workload", "short"])
    heading, row = run.output.splitlines()
    assert "median ms" in heading
    assert (row.split()[:2], row.split()[-1]) == (["short", urls[1]], "5/5")


@pytest.mark.parametrize("workload", ["messages", "responses"])
def test_a_server_without_the_route_gets_the_same_conversation_as_a_chat(
    urls, workload, monkeypatch
):
    send = render.Connection.send

    def without_route(connection, path, *more, **options):
        hidden = connection.url.endswith("/v1") and workload in path
        return send(connection, "/gone" if hidden else path, *more, **options)

    monkeypatch.setattr(render.Connection, "send", without_route)
    options = BenchOptions(workload=(workload,), requests=6, messages=12, api_key="k")
    own, other = compare([urls[0], urls[0] + "/v1"], options)
    assert (own.as_chat, other.as_chat, other.same_ids) == (False, True, 6)
    assert render.table_row(other, 30).endswith("(sent as chat)")


def test_failures_name_the_server_and_the_cause(urls):
    with pytest.raises(SetupError, match=f"{urls[0]} answered /v1/models with 401"):
        next(compare(urls, BenchOptions()))
    with pytest.raises(SetupError, match="not a URL"):
        next(compare(["nonsense"], BenchOptions()))
    for key in ("k\n", "k\udcff"):
        with pytest.raises(SetupError, match="HTTP cannot carry"):
            next(compare(urls, BenchOptions(api_key=key)))


def test_each_server_goes_first_and_follows_each_other_about_as_often(monkeypatch):
    visits = []

    def connect(url, api_key):
        def send(path, body=b"", may_lack=False):
            visits.extend([url] if body else [])
            return Answer(1.0, b'{"token_ids": []}')

        return nullcontext(SimpleNamespace(send=send))

    monkeypatch.setattr(render, "Connection", connect)
    render._interleave("abcd", [Request(b"{}")] * 1000, None)
    pairs = Counter(itertools.pairwise(visits))
    follows = [pairs[pair] for pair in itertools.permutations("abcd", 2)]
    firsts = [visits[::4].count(url) for url in "abcd"]
    assert all(max(counts) < 1.3 * min(counts) for counts in (follows, firsts))


@pytest.mark.parametrize("tool_calls", [False, True])
def test_no_timed_request_repeats_and_cold_ones_share_no_text(tool_calls):
    work = Workloads("m", 0, tool_calls)
    requests = [request for make in work.by_name().values() for request in make(12)]
    assert len({request.body for request in requests}) == len(requests)
    chats = [json.loads(request.body)["messages"] for request in work.cold(3)]
    texts = [message["content"] for chat in chats for message in chat if message["content"]]
    assert len(set(texts)) == len(texts)
    first, second = (json.loads(request.body)["messages"] for request in work.next_turn(1))
    assert second[:-2] == first


def test_the_plot_draws_bars_to_scale():
    rows = [
        {"server": server, "workload": workload, "median_ms": ms}
        for server, ms in (("render-serve", 1), ("floor", 3))
        for workload in ("short", "cold", "next")
    ]
    svg = plot.draw({"A <b>": {"rows": rows}})
    assert (svg.count('width="65.0"'), svg.count('width="195.0"')) == (3, 3)
    assert "A &lt;b&gt;" in svg
