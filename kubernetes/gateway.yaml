apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  ports: [{port: 8400}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  replicas: 2
  selector: {matchLabels: {app: gateway}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140 # it gives the calls in flight two minutes
      securityContext:
        {runAsNonRoot: true, runAsUser: 2000, runAsGroup: 0, fsGroup: 0, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: gateway
          image: forgeway-gateway
          command: [forgeway, gateway, --host, 0.0.0.0, --port, "8400"]
          env:
            - {name: FORGEWAY_CONFIG, value: /etc/forgeway/forgeway.toml}
            - {name: FORGEWAY_ADMIN_KEY, valueFrom: {secretKeyRef: {name: forgeway, key: admin-key}}}
            - {name: FORGEWAY_AGENT_KEY, valueFrom: {secretKeyRef: {name: forgeway, key: agent-key}}}
            - {name: PGPASSWORD, valueFrom: {secretKeyRef: {name: forgeway, key: database-password}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: forgeway, key: hf-token, optional: true}}}
          # Not /health, which fails on all gateways at once while the engines are down. A gateway that answers 503
          # keeps the episode out of training, but it cannot see a connection that the service has refused.
          readinessProbe: {tcpSocket: {port: 8400}}
          # The service goes on sending new calls for a moment after the pod is told to stop.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {requests: {cpu: 2, memory: 4Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /etc/forgeway}
            - {name: home, mountPath: /data}
            - {name: weights, mountPath: /data/weights}
            - {name: models, mountPath: /models}
      volumes:
        - {name: settings, configMap: {name: settings}}
        # It outlives a container that is killed, so the next one can fail the episodes whose calls were lost.
        - {name: home, emptyDir: {}}
        - {name: weights, persistentVolumeClaim: {claimName: weights}}
        - {name: models, persistentVolumeClaim: {claimName: models}}
