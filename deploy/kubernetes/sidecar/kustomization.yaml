# Adds the render service to each of your Deployments that has the label render-serve/sidecar=true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
    target: {kind: Deployment, labelSelector: render-serve/sidecar=true}
configMapGenerator:
  - name: render-serve-sidecar
    literals:
      - MODEL=ibm-granite/granite-3.1-1b-a400m-instruct
      - RENDER_SERVE_REVISION=0da7a48b0276d500ce5922fd2b33944091fc6c09
      - RENDER_SERVE_MATCH=vllm
      # The gateway only routes on the IDs, so images and long prompts are for the worker to judge.
      - RENDER_SERVE_MEDIA=omit
      - RENDER_SERVE_MAX_MODEL_LEN=none
