apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base/render
  - ../base/router
  - ../base/workers
  # One Service lists the workers of both. Routers match each to a model by the name that it serves.
  - workers-first.yaml
  - workers-second.yaml
images:
  - {name: render-serve, newName: render-serve}  # Set newName to where you pushed the images.
configMapGenerator:
  # Every pod reads these, so that all of them render alike. Any flag can be added as a variable.
  - name: render-serve-settings
    literals:
      - MODEL=ibm-granite/granite-3.1-1b-a400m-instruct
      # A commit, so that pods started on different days load the same files.
      - RENDER_SERVE_REVISION=0da7a48b0276d500ce5922fd2b33944091fc6c09
      - SECOND_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - SECOND_REVISION=12fd25f77366fa6b3b4b768ec3050bf629380bac
      # The same two values, for routers and render services. Spaces part further models.
      - RENDER_SERVE_ADD_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct,revision=12fd25f77366fa6b3b4b768ec3050bf629380bac
