# Our engine, with one GPU for each pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: workers
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: render-serve, app.kubernetes.io/component: worker}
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
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: render-serve:gpu
          args:
            - worker
            - $(MODEL)
            - --host=0.0.0.0
            - --drain-timeout=120
            - --device=cuda
            # A node on which Triton cannot run then fails, rather than serves slowly.
            - --kernels=triton
            - --kv-events-endpoint=tcp://*:5557
            - --kv-events-replay-endpoint=tcp://*:5558
          envFrom:
            - configMapRef: {name: render-serve-settings}
          env:
            - name: RENDER_SERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: render-serve-keys, key: worker-api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: render-serve-keys, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv-events, containerPort: 5557}
            - {name: kv-replay, containerPort: 5558}
          resources:
            # The server, the engine's process, and up to 8Gi of grammars. The processes talk over
            # sockets, so /dev/shm can stay as it is.
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Requests keep arriving until the pod's removal has reached the routers.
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
