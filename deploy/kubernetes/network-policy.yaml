# The scheduler's web pages have no TLS and no login. Only the operator needs them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mtdist
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mtdist}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: mtdist}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
      ports:
        - port: 8787
