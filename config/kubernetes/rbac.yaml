# The gateways' service account, and the permissions that they need in the cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: usher
  namespace: usher
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: usher
  namespace: usher
rules:
  # To start, stop and follow workers. A gateway that only finds existing engines needs only `list`.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list]
  # To read the workers' PodTemplate and their owner, and a failed engine's last output.
  - apiGroups: [""]
    resources: [podtemplates, pods/log]
    verbs: [get]
  # To give each worker the token that it joins with. The cluster removes the Secret with its pod.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: usher
  namespace: usher
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: usher
subjects:
  - kind: ServiceAccount
    name: usher
    namespace: usher
