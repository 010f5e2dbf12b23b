# The gateway addresses each engine by itself, to load weights and to reuse caches, so no service balances among them.
apiVersion: v1
kind: Service
metadata: {name: engine}
spec:
  clusterIP: None
  selector: {app: engine}
  ports: [{port: 8000}]
---
# vLLM's routes can replace the weights and need no key, so only gateways may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: engine}
spec:
  podSelector: {matchLabels: {app: engine}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: gateway}}}]
      ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: engine}
spec:
  serviceName: engine
  replicas: 2 # as many as engine.urls lists in forgeway.toml
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: engine}}
  template:
    metadata: {labels: {app: engine}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 2000, runAsGroup: 0, fsGroup: 0, fsGroupChangePolicy: OnRootMismatch}
      # The scheduler would spread the engines, and a node that has one has too few cards left for the trainer.
      affinity:
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm: {labelSelector: {matchLabels: {app: engine}}, topologyKey: kubernetes.io/hostname}
      initContainers:
        # Writes the vLLM command line that the settings need, and copies Forgeway's extension of vLLM.
        - name: setup
          image: forgeway-gateway
          command:
            - sh
            - -ec
            - |
              forgeway engine --print-vllm-command > /launch/vllm-command
              cp /opt/forgeway/engine/vllm_extension/*.py /launch
          env:
            - {name: FORGEWAY_CONFIG, value: /etc/forgeway/forgeway.toml}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: forgeway, key: hf-token, optional: true}}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /etc/forgeway}
            - {name: models, mountPath: /models}
            - {name: launch, mountPath: /launch}
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.32.0
          command:
            - python3
            - /opt/forgeway/engine/vllm_extension/forgeway_flags.py
            - /opt/forgeway/engine/vllm_extension/vllm-command
          args: [--host, 0.0.0.0, --port, "8000", --tensor-parallel-size, "4", --max-model-len, "32768"]
          workingDir: /home/vllm
          env:
            - {name: HF_HOME, value: /models}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: forgeway, key: hf-token, optional: true}}}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          # There is no liveness probe: the gateway finds a hung engine, and a swap of weights must not look like one.
          readinessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 9}
          resources:
            requests: {cpu: 16, memory: 128Gi}
            limits: {nvidia.com/gpu: 4}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: launch, mountPath: /opt/forgeway/engine/vllm_extension} # where Forgeway's own image has it
            - {name: weights, mountPath: /data/weights, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: settings, configMap: {name: settings}}
        - {name: weights, persistentVolumeClaim: {claimName: weights}}
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: launch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
