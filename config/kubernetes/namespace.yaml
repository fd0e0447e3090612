apiVersion: v1
kind: Namespace
metadata:
  name: usher
  labels:
    # The gateway may create pods in this namespace. The `baseline` level denies those pods the
    # nodes' files and network. The stricter `restricted` would refuse vLLM's image, which runs as root.
    pod-security.kubernetes.io/enforce: baseline
