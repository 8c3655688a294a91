# A fleet is one `job` in one `namespace`. docs/monitoring.md explains each alert.
#
# - Routers, render services and workers share some metric names. Only routers have
#   render_serve_router_queue_depth, so `and on (job, instance)` with it counts a request once.
# - Each router replica sees every worker, so gauges of workers are never summed.
# - A stream that fails has status 200, so `or` adds its error to those that have their own.
# - In `a / (b >= N)`, N is the traffic floor: below it there is no ratio, and no alert.
groups:
  - name: render-serve-availability
    rules:
      - alert: RenderServeNoRouter
        # A fleet that was deleted has no targets, and so no `up`.
        expr: |
          count by (namespace, job) (up)
            and on (namespace, job) last_over_time(render_serve_router_queue_depth[1d])
            unless on (namespace, job) render_serve_router_queue_depth
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            No router of {{ $labels.job }} can be scraped, so its other alerts are silent. Check
            that the routers run, and that Prometheus has their API key.

      - alert: RenderServeModelHasNoWorker
        expr: min by (namespace, job, model) (render_serve_router_model_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            A router has no worker for {{ $labels.model }}, and refuses its requests. Read each
            worker's detail and explanation in GET /workers.

      - alert: RenderServeRequestsFail
        expr: |
          sum by (namespace, job) (
            increase(render_serve_request_seconds_count{status=~"5..",
              route=~".*/completions|.*/responses|.*/messages|.*/generate|other"}[5m])
            and on (job, instance) render_serve_router_queue_depth
            or increase(render_serve_stream_errors_total{status=~"5.."}[5m])
            and on (job, instance) render_serve_router_queue_depth
          ) / (sum by (namespace, job) (
            increase(render_serve_request_seconds_count{
              route=~".*/completions|.*/responses|.*/messages|.*/generate|other"}[5m])
            and on (job, instance) render_serve_router_queue_depth
          ) >= 10) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests get a 5xx, as their status or at the end
            of their stream. Read error_type in the router's log, and then GET /workers.

      - alert: RenderServeWorkersDown
        expr: |
          max by (namespace, job) (
            sum by (namespace, job, instance) (render_serve_router_workers{state="down"})
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Workers that are down: {{ $value }}. GET /workers says why. Restart them, or take them
            off the router's list.

      - alert: RenderServeFailovers
        expr: sum by (namespace, job) (increase(render_serve_router_failovers_total[10m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            Workers failed in mid-stream, and others took over. The router's log names them: look
            there for a crash, or in a rollout give them longer to drain.

      - alert: RenderServeRequestKillsWorkers
        expr: |
          sum by (namespace, job) (
            increase(render_serve_router_refusals_total{reason="worker_deaths"}[15m])
          ) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            Two workers died under one request, which was then refused. Take its ID from the
            router's log, and look for the crash in the workers' logs.

  - name: render-serve-capacity
    rules:
      - alert: RenderServeOverloaded
        # A request past --max-requests is refused before it has a route, and counts as `other`.
        expr: |
          sum by (namespace, job) (
            increase(render_serve_request_seconds_count{status="429",
              route=~".*/completions|.*/responses|.*/messages|.*/generate|other"}[5m])
            and on (job, instance) render_serve_router_queue_depth
            or increase(render_serve_stream_errors_total{status="429"}[5m])
            and on (job, instance) render_serve_router_queue_depth
          ) / (sum by (namespace, job) (
            increase(render_serve_request_seconds_count{
              route=~".*/completions|.*/responses|.*/messages|.*/generate|other"}[5m])
            and on (job, instance) render_serve_router_queue_depth
          ) >= 10) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests get a 429. Add workers, or add routers if
            the error names --max-requests.

      - alert: RenderServeRouterQueueStays
        expr: sum by (namespace, job, model) (render_serve_router_model_queue_depth) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Requests for {{ $labels.model }} keep waiting in the router. Add workers, or raise
            --max-worker-requests if they have room.

      - alert: RenderServeWorkerQueueStays
        # The last line leaves out any vLLM that has nothing to do with a router.
        expr: |
          sum by (namespace, job, model_name) (vllm:num_requests_waiting) > 0
            and on (namespace, job) render_serve_router_queue_depth
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Requests for {{ $labels.model_name }} keep waiting in its workers. Add workers, or raise
            --max-num-seqs if their KV caches have room.

  - name: render-serve-matching
    rules:
      - alert: RenderServeRequestsGoAsText
        # Remote media, and what an engine offers only on its own routes, go as text by design.
        expr: |
          sum by (namespace, job) (
            increase(render_serve_router_forwards_total{mode="text", reason!~"media|capability"}[10m])
          ) / (sum by (namespace, job) (increase(render_serve_router_forwards_total[10m])) >= 10)
            > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests go as text, so workers make their own
            tokens and streams cannot fail over. GET /workers says how each worker differs.

      - alert: RenderServeMismatchedWorkers
        expr: max by (namespace, job) (render_serve_router_mismatched_workers) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Workers that do not match the router: {{ $value }}. Read their explanation in
            GET /workers, and give both sides the same model, revision and template.

      - alert: RenderServeWeightsDiffer
        expr: |
          max by (namespace, job, model) (render_serve_router_weight_mismatches{found_by="logprobs"})
            > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: >-
            Workers of {{ $labels.model }} answer with different weights. Find the odd ones under
            weights in GET /workers, and restart them on the right checkpoint.

  - name: render-serve-cache
    rules:
      - alert: RenderServeHitsMispredicted
        # All three kinds count only requests whose worker reported its hit. A prediction may be
        # rounded to 128 tokens, which on short prompts is a large share and no fault.
        expr: |
          (
            abs(
              sum by (namespace, job) (increase(render_serve_router_kv_tokens_total{kind="predicted"}[15m]))
              - sum by (namespace, job) (increase(render_serve_router_kv_tokens_total{kind="actual"}[15m]))
            ) > 128 * sum by (namespace, job) (increase(render_serve_router_forwards_total[15m]))
          ) / (
            sum by (namespace, job) (increase(render_serve_router_kv_tokens_total{kind="prompt"}[15m]))
              >= 100000
          ) > 0.15
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: >-
            Predicted and actual cache hits differ by {{ $value | humanizePercentage }} of prompt
            tokens. Where GET /workers shows the cache's source as predicted, give the router that
            worker's KV events.

      - alert: RenderServeCacheBreaks
        expr: |
          sum by (namespace, job, cause) (increase(render_serve_router_cache_lost_tokens_total[15m]))
            / on (namespace, job) group_left () (sum by (namespace, job) (
              increase(render_serve_rendered_tokens_total[15m])
              and on (job, instance) render_serve_router_queue_depth
            ) >= 100000) > 0.2
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of prompt tokens are computed again.
            {{ if eq $labels.cause "client" -}}
            Clients change earlier turns: fix the place that the x-render-cache-break header names.
            {{- else if eq $labels.cause "template" -}}
            The template rewrites earlier turns: try --keep-sampled-tokens on the router.
            {{- else if eq $labels.cause "eviction" -}}
            Workers evict conversations between turns: give them more KV cache, or add workers.
            {{- else -}}
            Turns go to other workers than the last: use --policy kv, and add workers if they are busy.
            {{- end }}
