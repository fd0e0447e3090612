apiVersion: v1
kind: Namespace
metadata:
  name: usher
  labels:
    # The gateway may create pods here, and this keeps them off the nodes' files and network. It is not `restricted`
    # because vLLM's image runs as root.
    pod-security.kubernetes.io/enforce: baseline
