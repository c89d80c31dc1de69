# The service account that gpudeck uses, and the least that it needs. See docs/providers/kubernetes.md.
# For a dashboard that only shows, leave out the bindings gpudeck-act and gpudeck-cordon.
apiVersion: v1
kind: Namespace
metadata: {name: gpudeck}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpudeck, namespace: gpudeck}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpudeck-read}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [events, namespaces, resourcequotas], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpudeck-logs}
rules:
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpudeck-act}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpudeck-cordon}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpudeck-read}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpudeck-read}
subjects: [{kind: ServiceAccount, name: gpudeck, namespace: gpudeck}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpudeck-logs}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpudeck-logs}
subjects: [{kind: ServiceAccount, name: gpudeck, namespace: gpudeck}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpudeck-act}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpudeck-act}
subjects: [{kind: ServiceAccount, name: gpudeck, namespace: gpudeck}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpudeck-cordon}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpudeck-cordon}
subjects: [{kind: ServiceAccount, name: gpudeck, namespace: gpudeck}]
