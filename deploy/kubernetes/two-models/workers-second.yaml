# Stock vLLM for SECOND_MODEL. Copy this file for each further model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: workers-second
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: render-serve
      app.kubernetes.io/component: worker
      render-serve/model: second
  template:
    metadata:
      labels:
        app.kubernetes.io/name: render-serve
        app.kubernetes.io/component: worker
        render-serve/model: second
    spec:
      # Service links set variables such as VLLM_PORT, which would be read as settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: vllm/vllm-openai:v0.36.0
          command: [vllm]
          args:
            - serve
            - $(SECOND_MODEL)
            - --revision=$(SECOND_REVISION)
            - --host=0.0.0.0
            - --shutdown-timeout=120
            - --enable-scale-out
            - --enable-prompt-tokens-details
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}
          envFrom:
            - configMapRef: {name: render-serve-settings}
          env:
            - name: VLLM_API_KEY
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
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Requests keep arriving until the pod's removal has reached the routers.
            preStop:
              sleep: {seconds: 10}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
