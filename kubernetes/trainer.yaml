# One pod for each node. When a rank dies, the others exit too, Kubernetes starts them again, and training resumes.
apiVersion: v1
kind: Service
metadata: {name: trainer}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the ranks must find each other in order to start
  selector: {app: trainer}
  ports: [{port: 29500}]
---
# The ranks trust whatever connects to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: trainer}
spec:
  podSelector: {matchLabels: {app: trainer}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: trainer}}}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: trainer}
spec:
  serviceName: trainer
  replicas: 2 # as many as --nnodes below
  podManagementPolicy: Parallel
  # All ranks need the same settings, and a rolling update would mix old ones with new. Delete the pods to update them.
  updateStrategy: {type: OnDelete}
  selector: {matchLabels: {app: trainer}}
  template:
    metadata: {labels: {app: trainer}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 600 # a trainer that is stopped may have a checkpoint to write
      securityContext:
        {runAsNonRoot: true, runAsUser: 2000, runAsGroup: 0, fsGroup: 0, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: trainer
          image: forgeway-trainer
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=trainer-0.trainer
            - --master-port=29500
            - --shutdown-timeout=590
            - --module
            - forgeway.trainer
            - --stay
          env:
            - name: NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            - {name: FORGEWAY_CONFIG, value: /etc/forgeway/forgeway.toml}
            - {name: PGPASSWORD, valueFrom: {secretKeyRef: {name: forgeway, key: database-password}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: forgeway, key: hf-token, optional: true}}}
          resources:
            requests: {cpu: 64, memory: 800Gi}
            limits: {nvidia.com/gpu: 8, memory: 800Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /etc/forgeway}
            - {name: weights, mountPath: /data/weights}
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: settings, configMap: {name: settings}}
        - {name: weights, persistentVolumeClaim: {claimName: weights}}
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
