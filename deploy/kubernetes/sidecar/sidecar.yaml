apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        # A native sidecar: it is ready before the pod's own containers start, and stops after them.
        - name: render
          image: render-serve:cpu
          restartPolicy: Always
          args:
            - serve
            - $(MODEL)
            - --host=127.0.0.1
            - --port=8000
          envFrom:
            - configMapRef: {name: render-serve-sidecar}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: render-serve-keys, key: hf-token, optional: true}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          # The kubelet's HTTP probes cannot reach a server on loopback.
          startupProbe:
            exec:
              command:
                - python
                - -c
                - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/ready")
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            exec:
              command:
                - python
                - -c
                - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/health")
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: render-cache, mountPath: /cache}
            - {name: render-tmp, mountPath: /tmp}
      volumes:
        - {name: render-cache, emptyDir: {}}
        - {name: render-tmp, emptyDir: {}}
