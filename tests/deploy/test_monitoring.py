"""The alerts, the dashboard and the docs name only what real servers have."""

import asyncio
import itertools
import re
import socket
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from render_serve.cli.main import root
from tests.deploy.test_kubernetes import BASE, VARIANTS, read, resources
from tests.support.data import ROOT
from tests.support.fake_workers import CHAT, GENERATE
from tests.support.monitoring import (
    ALERTS,
    DASHBOARD,
    FOLDER,
    GROUPS,
    PANELS,
    TARGETS,
    Servers,
    chat,
    filled,
    promtool,
    reaches,
)

OF_TARGETS = {"namespace", "job", "instance"}  # Prometheus adds these, and `up`.
SELECTOR = re.compile(r"([a-zA-Z_][\w:]*)(?:\{([^}]*)\})?")
MATCHER = re.compile(r'(\w+)(=~|!~|!=|=)"([^"]*)"')
GROUPING = re.compile(r"\b(?:by|on|group_left) \(([^)]*)\)")
# Ranges, numbers, operators and the names of functions: all else is a selector.
SYNTAX = re.compile(r"\[[^]]*\]|\b(?:and|or|unless)\b|\b\w+\s*\(")

OPERATIONS, MONITORING = (
    (ROOT / "docs" / f"{n}.md").read_text() for n in ("operations", "monitoring")
)
SYMPTOMS = "".join(re.findall(r"^\| Symptom \|.*?\n\n", OPERATIONS, re.MULTILINE | re.DOTALL))
SUMMARIES = "\n".join(rule["annotations"]["summary"] for rule in ALERTS.values())
DESCRIPTIONS = "\n".join(panel["description"] for panel in PANELS)


def in_prose(text):
    return re.findall(r"\b(?:render_serve_|vllm:|process_)\w+(?:\{[^}]*\})?", text)


def queries():
    """Each with the labels that its results are read for."""
    for rule in ALERTS.values():
        yield rule["expr"], re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
    for target in TARGETS:
        yield target["expr"], re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
    for variable in DASHBOARD["templating"]["list"][1:]:
        query, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        yield re.sub(r'{__name__=~"(.+)"}', r"\1", query), [label]
    for selector in in_prose(SYMPTOMS + MONITORING + SUMMARIES):
        yield selector, []


def unknown(query, read_for, samples):
    """The query's metrics, labels and values that no sample has."""
    grouped = re.findall(r"\w+", " ".join(GROUPING.findall(query)))
    present, missing = set(OF_TARGETS), []
    for name, matchers in SELECTOR.findall(SYNTAX.sub(" ", GROUPING.sub("(", query))):
        series = [sample.labels for sample in samples if sample.name == name]
        if not series and name != "up":
            missing.append(name)
        present.update(*series)
        for label, operator, pattern in MATCHER.findall(matchers):
            values = {labels[label] for labels in series if label in labels}
            options = pattern.split("|") if "~" in operator else [re.escape(pattern)]
            absent = [o for o in options if not any(re.fullmatch(o, value) for value in values)]
            missing += [f"{name}: {label}={o}" for o in absent if label not in OF_TARGETS]
    return missing + [label for label in (*grouped, *read_for) if label not in present]


async def scraped(*servers):
    replies = [await server.client.get("/metrics") for server in servers]
    # Prometheus 3 refuses a type that it does not know.
    assert all(r.headers["content-type"].startswith("text/plain; version=0.0.4") for r in replies)
    return [reply.text for reply in replies]


def samples_of(*pages):
    families = (family for page in pages for family in text_string_to_metric_families(page))
    return [sample for family in families for sample in family.samples]


@pytest.fixture
async def pages(fleet, tmp_path):
    """`/metrics` of a router that has met faults, of a worker and of a render service."""
    servers = Servers(fleet, tmp_path / "model")
    worker, service = servers.worker(), servers.render_service()
    (stock,), targets = await servers.vouched_for(1)
    deaf = fleet.cleanup.enter_context(socket.socket())
    deaf.bind(("127.0.0.1", 0))
    nobody = f"http://127.0.0.1:{deaf.getsockname()[1]}"
    router = servers.router([*targets, nobody], "--media=omit", "--max-retries=0")
    await reaches(router, "up", "down")

    bodies = {
        "/v1/completions": {"prompt": "Hi"},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
        "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}]},
        GENERATE: {"token_ids": [5, 6], "sampling_params": {"max_tokens": 2}},
        "/nowhere": {},
    }
    for path, body in bodies.items():
        await router.client.post(path, json={"model": "m", "max_tokens": 2} | body)
    picture = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
    await chat(router, "Look.", [picture])
    await chat(router, logprobs=True, logprobs_mode="processed_logprobs")
    for status in (429, 500):
        stock.faults.append(status)
        await chat(router)
    for server in (worker, service):
        await asyncio.to_thread(server.wait)
    await chat(worker)
    await service.client.post(f"{CHAT}/render", json=bodies["/v1/messages"])
    return await scraped(router, worker, service)


async def test_each_metric_label_and_value_that_is_named_exists(pages):
    samples = samples_of(*pages)
    assert {q: found for q, labels in queries() if (found := unknown(q, labels, samples))} == {}
    assert len(in_prose(SYMPTOMS)) >= 8

    wrong = 'sum by (mood) (rate(render_serve_router_forwards_total{mode=~"text|ids", a="b"}[5m]))'
    assert unknown(f"{wrong} / vllm:nothing", ["hue"], samples) == [
        "render_serve_router_forwards_total: mode=ids",
        "render_serve_router_forwards_total: a=b",
        "vllm:nothing",
        "mood",
        "hue",
    ]

    # What a router shares with the others must be narrowed to routers, by a name that is its own.
    of_router, *of_others = ({sample.name for sample in samples_of(page)} for page in pages)
    shared, marker = of_router & set().union(*of_others), "render_serve_router_queue_depth"
    assert marker in of_router - shared
    for query in (each["expr"] for each in (*ALERTS.values(), *TARGETS)):
        uses = sum(name in shared for name in re.findall(r"[\w:]+", query))
        assert uses == query.count(f"and on (job, instance) {marker}"), query


def test_each_flag_that_is_named_exists():
    commands = (root.get_command(None, name) for name in ("router", "worker"))
    ours = {flag for command in commands for param in command.params for flag in param.opts}
    of_engines = re.findall(r"--[\w-]+", (ROOT / "docs" / "stock-engines.md").read_text())
    named = re.findall(r"--[a-z][\w-]+", SYMPTOMS + SUMMARIES + DESCRIPTIONS)
    assert set(named) - ours - set(of_engines) == set()


def test_the_docs_list_each_alert_with_its_wait():
    rows = re.findall(r"^\| `(\w+)` \|.*\| (\w+) \| (\w+) \|$", MONITORING, re.MULTILINE)
    listed = [(f"RenderServe{name}", wait, severity) for name, wait, severity in rows]
    assert listed == [(n, r["for"], r["labels"]["severity"]) for n, r in ALERTS.items()]


def test_panels_are_described_follow_the_variables_and_do_not_overlap():
    for panel in PANELS:
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"
        assert all('job=~"$job", instance=~"$' in target["expr"] for target in panel["targets"])
    cells = [
        cell
        for at in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for cell in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_pod_monitor_scrapes_each_pod_once_with_its_own_key(variant):
    monitor = read(FOLDER / "pod-monitor.yaml")[0]["spec"]
    pods = [r["spec"]["template"] for r in resources(BASE / variant) if r["kind"] == "Deployment"]
    assert pods
    for pod in pods:
        labels, (container,) = pod["metadata"]["labels"], pod["spec"]["containers"]
        assert monitor["selector"]["matchLabels"].items() <= labels.items()
        meta = {"__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", k): labels[k] for k in labels}
        (endpoint,) = (
            each
            for each in monitor["podMetricsEndpoints"]
            if all(
                re.fullmatch(r["regex"], meta[r["sourceLabels"][0]]) for r in each["relabelings"]
            )
        )
        assert endpoint["port"] in [port["name"] for port in container["ports"]]
        secrets = {entry["name"]: entry["valueFrom"]["secretKeyRef"] for entry in container["env"]}
        key = secrets.get("RENDER_SERVE_API_KEY") or secrets.get("VLLM_API_KEY")
        assert endpoint.get("authorization", {}).get("credentials") == key


def test_the_operators_resource_holds_the_same_rules(tmp_path):
    printed = subprocess.check_output(FOLDER / "prometheus-rule.sh", cwd=tmp_path)
    resource = yaml.safe_load(printed)
    assert (resource["kind"], resource["spec"]) == ("PrometheusRule", {"groups": GROUPS})


@pytest.mark.slow
def test_promtool_accepts_the_rules_and_each_panels_query(tmp_path):
    rules = [{"record": f"q{n}", "expr": filled(t["expr"], "x")} for n, t in enumerate(TARGETS)]
    path = tmp_path / "panels.yaml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    result = promtool("check", "rules", "--lint-fatal", FOLDER / "alerts.yaml", path)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
async def test_promtool_finds_no_fault_in_any_servers_metrics(pages):
    for page in pages:
        result = promtool("check", "metrics", input=page)
        # A worker keeps vLLM's names, colons and all, so that vLLM's dashboards work.
        excused = r"vllm:\w+ metric names should not contain ':'\n"
        assert re.sub(excused, "", result.stdout) == ""
        assert result.returncode == (3 if "vllm:" in page else 0)
