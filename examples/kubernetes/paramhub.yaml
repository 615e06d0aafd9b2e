# Three servers and two workers. Every pod takes the cluster's token from the secret `paramhub`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: paramhub}
spec:
  accessModes: [ReadWriteMany]  # Each server writes its own shards of a checkpoint.
  resources: {requests: {storage: 100Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: paramhub}
spec:
  selector: {app: paramhub-first}
  ports: [{name: coordinator, port: 7400}, {name: server, port: 7401}]
---
apiVersion: apps/v1
kind: Deployment  # A StatefulSet would not replace a pod whose node is lost.
metadata: {name: paramhub-first}
spec:
  strategy: {type: Recreate}  # An update stops the old pod first.
  selector: {matchLabels: {app: paramhub-first}}
  template:
    metadata: {labels: {app: paramhub-first}}
    spec:
      terminationGracePeriodSeconds: 600  # time for the last checkpoint
      containers:
        - name: serve
          image: my-training
          command: [paramhub, serve, "--listen=0.0.0.0:7400", --advertise=paramhub, --server-port=7401, --workers=2,
                    --servers=3, --replicas=2, --timeout=120, --state=/mnt/state, --checkpoints=/mnt/shared/saved]
          envFrom: [{secretRef: {name: paramhub}}]
          volumeMounts: [{name: state, mountPath: /mnt/state}, {name: shared, mountPath: /mnt/shared}]
      volumes:
        - {name: state, emptyDir: {}}  # It outlives the container, and goes with the pod.
        - {name: shared, persistentVolumeClaim: {claimName: paramhub}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: paramhub-servers}
spec:
  replicas: 2
  selector: {matchLabels: {app: paramhub-server}}
  template:
    metadata: {labels: {app: paramhub-server}}
    spec:
      terminationGracePeriodSeconds: 600
      affinity:
        podAntiAffinity:  # one server on each node, so that a shard's replicas are apart
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchExpressions: [{key: app, operator: In, values: [paramhub-first, paramhub-server]}]}
      containers:
        - name: serve
          image: my-training
          command: [paramhub, serve, "--join=paramhub:7400"]
          envFrom: [{secretRef: {name: paramhub}}]
          volumeMounts: [{name: shared, mountPath: /mnt/shared}]
      volumes: [{name: shared, persistentVolumeClaim: {claimName: paramhub}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: paramhub-workers}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 20
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: my-training
          command: [sh, -c, "RANK=$JOB_COMPLETION_INDEX exec python worker.py"]
          env: [{name: PARAMHUB_ADDRESS, value: "paramhub:7400"}]
          envFrom: [{secretRef: {name: paramhub}}]
