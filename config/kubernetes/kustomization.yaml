# Deploys usher with `kubectl apply -k config/kubernetes`. The gateways also need a Secret, which
# docs/kubernetes.md shows how to create.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - config.yaml
  - gateway.yaml
  - owner.yaml
  - worker.yaml
images:
  # Build docker/Dockerfile, push the image, and name it here. Gateways and sidecars both use it.
  - name: usher
    newName: usher
    newTag: 0.1.0
