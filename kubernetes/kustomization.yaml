# Forgeway on several nodes. docs/guides/kubernetes.md says what to change before `kubectl apply -k kubernetes`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forgeway
resources: [volumes.yaml, postgres.yaml, engine.yaml, gateway.yaml, trainer.yaml]

# A map's name holds a hash of its contents, so a changed setting restarts the pods that read it.
configMapGenerator:
  - name: settings
    files: [forgeway.toml]

images:
  - {name: forgeway-gateway, newName: registry.example.com/forgeway-gateway}
  - {name: forgeway-trainer, newName: registry.example.com/forgeway-trainer}
