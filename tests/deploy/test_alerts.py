"""The alerts on made-up series, as `promtool test rules` runs them."""

import pytest
import yaml

from tests.support.monitoring import ALERTS, FOLDER, promtool

MINUTES = 75
ROUTERS, WORKERS = ("router-1", "router-2"), ("gpu-1", "gpu-2")

DEPTH = "render_serve_router_queue_depth"
MODEL_DEPTH = 'render_serve_router_model_queue_depth{model="m"}'
MODEL_WORKERS = 'render_serve_router_model_workers{model="m"}'
MISMATCHED = "render_serve_router_mismatched_workers"
FAILOVERS = "render_serve_router_failovers_total"
RENDERED = "render_serve_rendered_tokens_total"
WAITING = 'vllm:num_requests_waiting{model_name="m"}'


def requests(status, route="/v1/chat/completions"):
    return f'render_serve_request_seconds_count{{route="{route}",status="{status}"}}'


def stream_errors(status):
    return f'render_serve_stream_errors_total{{status="{status}"}}'


def of_router(name, **labels):
    pairs = ",".join(f'{label}="{value}"' for label, value in labels.items())
    return f"render_serve_router_{name}{{{pairs}}}"


def text(reason):
    return of_router("forwards_total", mode="text", reason=reason)


def lost(cause):
    return of_router("cache_lost_tokens_total", cause=cause)


def stays(value):
    return f"{value}+0x{MINUTES}"


def grows(each_minute):
    return f"0+{each_minute}x{MINUTES}"


def lately(minutes, before, after):
    return f"{before}+0x{MINUTES - minutes} {after}+0x{minutes - 1}"


def burst(minutes_ago, size):
    return lately(minutes_ago, 0, size)


def hits(prompt, predicted, actual):
    kinds = {"prompt": prompt, "predicted": predicted, "actual": actual}
    return {of_router("kv_tokens_total", kind=kind): grows(n) for kind, n in kinds.items()}


OK, AS_IDS = requests(200), of_router("forwards_total", mode="tokens", reason="matched")
DEATHS = of_router("refusals_total", reason="worker_deaths")
DOWN = of_router("workers", state="down", grade="matched")
WEIGHTS = of_router("weight_mismatches", model="m", found_by="logprobs")
SPIKE = burst(9, 9_000_000)  # Of tokens, as when a worker restarts.
GONE = f"0+0x{MINUTES - 10} stale"

# Each minute, a router has 100 requests of 10,000 tokens.
ROUTER = {
    "up": stays(1),
    OK: grows(100),
    requests(200, "/metrics"): grows(4000),
    AS_IDS: grows(100),
    RENDERED: grows(1_000_000),
    **hits(1_000_000, 900_000, 880_000),
    lost("client"): grows(20_000),
    MODEL_WORKERS: stays(2),
    of_router("workers", state="up", grade="matched"): stays(2),
    **dict.fromkeys((DEPTH, MODEL_DEPTH, MISMATCHED, FAILOVERS, DEATHS, WEIGHTS), stays(0)),
}
# So much, that any ratio that counts it is diluted.
WORKER = {"up": stays(1), OK: grows(9000), RENDERED: grows(90_000_000), WAITING: stays(0)}
IDLE = dict.fromkeys((OK, AS_IDS, RENDERED, lost("client")), stays(0)) | hits(0, 0, 0)


def routers(changes):
    return dict.fromkeys(ROUTERS, changes)


def one_router(changes):
    return {ROUTERS[0]: changes}


def workers(changes):
    return dict.fromkeys(WORKERS, changes)


# By alert: the changes to a healthy fleet that raise it, and like ones that must not.
CASES = {
    "NoRouter": (
        [routers({"up": lately(10, 1, 0), DEPTH: GONE})],
        [
            one_router({"up": lately(10, 1, 0), DEPTH: GONE}),
            routers({"up": lately(2, 1, 0), DEPTH: f"0+0x{MINUTES - 2} stale"}),
            routers({"up": GONE, DEPTH: GONE}) | workers({"up": GONE}),  # It was deleted.
        ],
    ),
    "ModelHasNoWorker": (
        [
            one_router({MODEL_WORKERS: lately(4, 2, 0)}),
            routers(IDLE | {of_router("model_workers", model="second"): stays(0)}),
        ],
        [routers({MODEL_WORKERS: lately(1, 2, 0)})],
    ),
    "RequestsFail": (
        [
            routers({requests(503): grows(8)}),
            routers({OK: None, requests(500, "/v1/messages"): grows(2)}),
            routers({stream_errors(503): grows(8)}),
            routers({requests(503): grows(3), stream_errors(503): grows(3)}),
        ],
        [
            routers({stream_errors(503): grows(3), stream_errors(400): grows(50)}),
            workers({stream_errors(500): grows(9000)}),
            routers({requests(503): grows(3), requests(400): grows(50), requests(499): grows(50)}),
            routers({requests(503): burst(2, 500)}),
            routers({requests(503, "/ready"): grows(30)}),
            routers(IDLE) | one_router(IDLE | {requests(503): grows(1)}),
            workers({requests(500): grows(9000)}),  # The routers tried again.
        ],
    ),
    "WorkersDown": (
        [routers({DOWN: stays(1)})],
        [routers({DOWN: lately(10, 0, 1), of_router("workers", state="draining"): stays(1)})],
    ),
    "Failovers": (
        [one_router({FAILOVERS: burst(3, 1)})],
        [routers({FAILOVERS: burst(30, 9)}), routers({FAILOVERS: lately(3, 9, 0)})],
    ),
    "RequestKillsWorkers": (
        [one_router({DEATHS: burst(3, 1)})],
        [routers({of_router("refusals_total", reason="context_length"): grows(9)})],
    ),
    "Overloaded": (
        [
            routers({requests(429): grows(8)}),
            routers({requests(429, "other"): grows(8)}),
            routers({stream_errors(429): grows(8)}),
        ],
        [
            routers({requests(429): grows(3)}),
            routers({requests(429): burst(2, 500)}),
            routers(IDLE) | one_router(IDLE | {requests(429): grows(1)}),
            workers({requests(429): grows(9000), stream_errors(429): grows(9000)}),
        ],
    ),
    "RouterQueueStays": (
        [one_router({MODEL_DEPTH: stays(3)})],
        [routers({MODEL_DEPTH: lately(5, 0, 500)})],
    ),
    "WorkerQueueStays": (
        [workers({WAITING: stays(3)})],
        [workers({WAITING: lately(5, 0, 500)}), workers({WAITING: stays(3)}) | routers(None)],
    ),
    "RequestsGoAsText": (
        [
            routers({text("probe_failed"): grows(4), text("fingerprint_mismatch"): grows(4)}),
            routers({AS_IDS: None, text("unprobed"): grows(1)}),
        ],
        [
            routers({text("media"): grows(50), text("capability"): grows(50)}),
            routers({text("probe_failed"): grows(3)}),
            routers({text("probe_failed"): burst(5, 500)}),
            routers(IDLE | {text("probe_failed"): grows(0.3)}),
        ],
    ),
    "MismatchedWorkers": (
        [routers(IDLE | {MISMATCHED: stays(1)})],
        [routers({MISMATCHED: lately(10, 0, 1)})],
    ),
    "WeightsDiffer": (
        [routers({WEIGHTS: stays(1)})],
        [
            routers({WEIGHTS: lately(40, 0, 1)}),
            routers({of_router("weight_mismatches", model="m", found_by="report"): stays(1)}),
        ],
    ),
    "HitsMispredicted": (
        [routers(hits(1_000_000, 900_000, 0)), routers(hits(1_000_000, 500_000, 900_000))],
        [
            routers(dict.fromkeys(hits(0, 0, 0))),  # No worker reports its hits.
            routers(hits(0, 0, 0)),
            routers(hits(50_000, 0, 0) | {of_router("kv_tokens_total", kind="actual"): SPIKE}),
            routers(hits(200_000, 180_000, 180_000)),  # Only some do.
            routers(hits(10_000, 4_800, 8_000)),  # Prompts of 100 tokens.
            routers(IDLE | hits(2_000, 2_000, 0)),
        ],
    ),
    "CacheBreaks": (
        [
            routers({lost("client"): grows(250_000)}),
            routers(dict.fromkeys(hits(0, 0, 0)) | {lost("template"): grows(900_000)}),
        ],
        [
            routers({lost("eviction"): grows(150_000)}),
            routers({lost("routing"): SPIKE}),
            routers(IDLE | {RENDERED: grows(2_000), lost("client"): grows(2_000)}),
        ],
    ),
}


def fleet(changes, namespace, job):
    """A change of None leaves out that series, or that whole process."""
    for instance in (*ROUTERS, *WORKERS):
        if (own := changes.get(instance, {})) is None:
            continue
        target = f'namespace="{namespace}",job="{job}",instance="{namespace}-{instance}"'
        for series, values in ((ROUTER if instance in ROUTERS else WORKER) | own).items():
            name, _, labels = series.removesuffix("}").partition("{")
            if values is not None:
                yield {"series": f"{name}{{{target},{labels}}}", "values": values}


def case(changes, firing=None):
    """Healthy fleets stand beside the changed one, and each shares one of its two names."""
    series = [*fleet(changes, "a", "x"), *fleet({}, "a", "y"), *fleet({}, "b", "x")]
    labels = f'{{alertname="RenderServe{firing}",namespace="a",job="x"}}'
    check = {
        "expr": 'count by (alertname, namespace, job) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": labels, "value": 1}] if firing else [],
    }
    return {"name": str(changes), "input_series": series, "promql_expr_test": [check]}


def run(tmp_path, *cases):
    path = tmp_path / "cases.yaml"
    tests = [{"interval": "1m", **each} for each in cases]
    path.write_text(yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yaml")], "tests": tests}))
    result = promtool("test", "rules", path)
    assert result.returncode == 0, result.stdout


def test_each_alert_is_complete_and_has_cases():
    assert [f"RenderServe{name}" for name in CASES] == list(ALERTS)
    assert all(firing and silent for firing, silent in CASES.values())
    for rule in ALERTS.values():
        assert rule["for"]
        assert rule["annotations"]["summary"]
        assert rule["labels"]["severity"] in ("critical", "warning")


@pytest.mark.slow
def test_healthy_and_idle_fleets_raise_nothing(tmp_path):
    run(tmp_path, case({}), case(routers(IDLE)))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_fault_raises_its_alert_alone_and_its_look_alikes_raise_none(tmp_path, name):
    firing, silent = CASES[name]
    run(tmp_path, *(case(each, name) for each in firing), *map(case, silent))


@pytest.mark.slow
def test_summaries_count_a_worker_once_and_give_each_cause_its_remedy(tmp_path):
    remedies = {
        "client": "Clients change earlier turns: "
        "fix the place that the x-render-cache-break header names.",
        "template": "The template rewrites earlier turns: try --keep-sampled-tokens on the router.",
        "eviction": "Workers evict conversations between turns: "
        "give them more KV cache, or add workers.",
        "routing": "Turns go to other workers than the last: "
        "use --policy kv, and add workers if they are busy.",
    }
    faults = {MISMATCHED: stays(1), DOWN: stays(1), of_router("workers", state="down"): stays(2)}
    faults |= {lost(cause): grows(250_000) for cause in remedies}

    def expected(name, *alerts):
        target = {"namespace": "a", "job": "x", "severity": "warning"}
        alerts = [{"exp_labels": target | a, "exp_annotations": {"summary": s}} for a, s in alerts]
        return {"alertname": f"RenderServe{name}", "eval_time": "30m", "exp_alerts": alerts}

    def counting(name, value):
        summary = ALERTS[f"RenderServe{name}"]["annotations"]["summary"]
        return expected(name, ({}, summary.replace("{{ $value }}", str(value))))

    start = "25% of prompt tokens are computed again. "
    breaks = expected("CacheBreaks", *(({"cause": c}, start + r) for c, r in remedies.items()))
    checks = [counting("MismatchedWorkers", 1), counting("WorkersDown", 3), breaks]
    series = list(fleet(routers(faults), "a", "x"))
    run(tmp_path, {"input_series": series, "alert_rule_test": checks})
