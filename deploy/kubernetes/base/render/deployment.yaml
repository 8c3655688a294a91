# The render service. It has no API key, because Dynamo and llm-d send none.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: render
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: render}
  template:
    metadata:
      labels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: render}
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
        - name: render
          image: render-serve:cpu
          args:
            - serve
            - $(MODEL)
            - --host=0.0.0.0
            - --drain-timeout=120
            # Gateways only route on the IDs, so images and long prompts are for the worker to judge.
            - --media=omit
            - --max-model-len=none
          envFrom:
            - configMapRef: {name: render-serve-settings}
          env:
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
