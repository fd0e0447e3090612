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
  # Discovery needs only `list`.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list]
  # A group's template, and a failed engine's last output.
  - apiGroups: [""]
    resources: [podtemplates, pods/log]
    verbs: [get]
  # Each worker's join token. The cluster removes the Secret with its pod.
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
