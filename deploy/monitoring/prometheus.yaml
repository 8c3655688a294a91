# For a Prometheus without the operator. Set the addresses, and write each key to its file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
# Each key needs its own entry. The `job` label makes them one fleet again.
scrape_configs:
  - job_name: routers
    authorization: {credentials_file: api-key}
    static_configs:
      - targets: ["router-1:8000", "router-2:8000"]
        labels: {job: render-serve}
  - job_name: workers
    authorization: {credentials_file: worker-api-key}
    static_configs:
      - targets: ["gpu-1:8000", "gpu-2:8000"]
        labels: {job: render-serve}
