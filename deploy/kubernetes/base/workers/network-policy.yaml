apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: worker}
  policyTypes: [Ingress]
  ingress:
    # KV events hold prompt tokens, and their ports take no key.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: router}
      ports:
        - {port: 8000, protocol: TCP}
        - {port: 5557, protocol: TCP}
        - {port: 5558, protocol: TCP}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 8000, protocol: TCP}
