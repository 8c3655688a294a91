# For the Prometheus operator. Apply it in the fleet's namespace, where the keys are.
# All of its targets get one job, NAMESPACE/render-serve.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: render-serve
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: render-serve}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: render-serve-keys, key: api-key}
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: router
    - port: http
      interval: 15s
      authorization:
        credentials: {name: render-serve-keys, key: worker-api-key}
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: worker
    - port: http
      interval: 15s
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: render
