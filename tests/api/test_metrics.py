import datetime
import random

import numpy as np
import pytest
from prometheus_client import REGISTRY, Histogram
from prometheus_client.parser import text_string_to_metric_families

from render_serve.api import metrics
from render_serve.protocol.rendered import Rendered

NAME = "render_serve_request_seconds"


def scraped(route):
    families = text_string_to_metric_families(metrics.exposition().decode())
    samples = next(family for family in families if family.name == NAME).samples
    return {(s.name, s.labels.get("le")): s.value for s in samples if s.labels["route"] == route}


def test_a_scrape_shows_what_the_library_would_have_counted_at_once():
    rng, plain = random.Random(0), Histogram(NAME, "", buckets=metrics._SLOW, registry=None)
    for _ in range(10):
        for _ in range(rng.randrange(1, 100)):
            seconds = 10 ** rng.uniform(-4, 3)
            metrics.observe_request("/scraped", 200, seconds)
            plain.observe(seconds)
        expected = {(s.name, s.labels.get("le")): s.value for s in plain.collect()[0].samples}
        del expected[f"{NAME}_created", None]
        assert scraped("/scraped") == pytest.approx(expected)


def test_values_do_not_pile_up_without_a_scrape():
    def counts():
        return (
            REGISTRY.get_sample_value(f"{NAME}_count", {"route": "/unscraped", "status": "200"}),
            REGISTRY.get_sample_value(
                "render_serve_render_stage_seconds_count", {"stage": "parse"}
            ),
        )

    before = counts()[1]
    for _ in range(1000):
        metrics.PARSE_SECONDS.observe(0.1)
        metrics.observe_request("/unscraped", 200, 0.1)
    requests, parses = counts()
    assert min(requests, parses - before) > 950


def test_the_prompts_of_large_batches_do_not_wait_for_later_requests():
    ids, name = np.zeros(1, np.uint32), "render_serve_rendered_tokens_total"
    rendered = Rendered(ids=ids, text=None, fingerprint=None, date=datetime.date.min)
    before = REGISTRY.get_sample_value(name)
    for _ in range(1000):
        metrics.observe_render(rendered)
    assert REGISTRY.get_sample_value(name) - before > 900
