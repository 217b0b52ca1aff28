apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mtdist
resources:
  - cluster.yaml
  - cronjob.yaml
  - network-policy.yaml
images:
  - name: mtdist
    newName: registry.example.org/mtdist
    newTag: "0.1.0"
