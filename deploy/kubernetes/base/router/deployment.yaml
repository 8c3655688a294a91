# Routers share no state: each finds the workers in DNS and builds its own index.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: router}
    spec:
      # Service links set variables such as RENDER_SERVE_PORT, which would be read as settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: render-serve:cpu
          args:
            - router
            - $(MODEL)
            - --worker-dns=http://workers:8000
            - --host=0.0.0.0
            - --drain-timeout=120
          envFrom:
            - configMapRef: {name: render-serve-settings}
          env:
            - name: RENDER_SERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: render-serve-keys, key: api-key}
            - name: RENDER_SERVE_WORKER_API_KEY
              valueFrom:
                secretKeyRef: {name: render-serve-keys, key: worker-api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: render-serve-keys, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Requests keep arriving until the pod's removal has reached every node.
            preStop:
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
