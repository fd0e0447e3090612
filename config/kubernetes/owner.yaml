# The owner of every worker's pod. `kubectl drain` refuses a pod that has no owner, unless it is given
# --force. No pod is made from this template. Deleting it deletes the workers' pods.
apiVersion: v1
kind: PodTemplate
metadata:
  name: usher-workers
  namespace: usher
template:
  spec:
    containers:
      - {name: unused, image: unused}
