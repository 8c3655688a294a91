apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: render
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: render}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
