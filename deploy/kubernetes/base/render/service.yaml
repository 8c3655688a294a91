apiVersion: v1
kind: Service
metadata:
  name: render
spec:
  selector: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: render}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: render
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: render}
