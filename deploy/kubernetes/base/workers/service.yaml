# Headless, so that DNS gives the routers one address for each ready worker.
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: worker}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: workers
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: worker}
