# kubectl apply -k config/kubernetes. docs/kubernetes.md has the Secret that goes with it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - config.yaml
  - gateway.yaml
  - worker.yaml
images:
  # Build docker/Dockerfile, push it, and name it here. Gateways and sidecars both run it.
  - name: usher
    newName: usher
    newTag: 0.1.0
