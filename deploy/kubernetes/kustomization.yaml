# kubectl apply -k deploy/kubernetes, once the secrets are there. docs/deploy.md has the recipe.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: promptmill
resources:
  - broker.yaml
  - gateway.yaml
  - worker.yaml
  - autoscaling.yaml  # needs KEDA; without it, leave this out and use `kubectl scale`
images:  # the Dockerfile's targets, wherever you have pushed them
  - {name: promptmill-broker, newName: registry.example.com/promptmill-broker, newTag: 0.3.0}
  - {name: promptmill-gpu, newName: registry.example.com/promptmill-gpu, newTag: 0.3.0}
