# lockstep submit k8s fact_base --data s3://my-bucket/data --run s3://my-bucket/runs/fact-base --name fact-base --image lockstep:0.1.0 --no-check --dry-run
apiVersion: v1
kind: ConfigMap
metadata:
  name: "fact-base"
  labels: {app.kubernetes.io/name: lockstep, app.kubernetes.io/instance: "fact-base"}
data:
  config.toml: |
    augmentation.brightness = 0.2
    augmentation.contrast = 0.2
    augmentation.crop = 0.95
    augmentation.saturation = 0.2
    batch.global = 128
    batch.micro = 4
    checkpoint.every = 1000
    checkpoint.every_seconds = 600
    checkpoint.keep_every = 0
    checkpoint.keep_last = 3
    collective.bucket_mb = 32
    collective.timeout_seconds = 900
    cuda.fused = true
    cuda.graphs = true
    cuda.tf32 = false
    data.exclude = []
    data.match_by = "name"
    deterministic = true
    device = "auto"
    eval.best_by = ""
    eval.every = 1000
    eval.validation_samples = 1024
    eval.video_steps = 1000
    extends = "fact_base"
    logging.prometheus = ""
    logging.tensorboard = true
    optimizer.backbone_lr_ratio = 0.1
    optimizer.betas = [0.9,0.999]
    optimizer.clip_norm = 1
    optimizer.cooldown_steps = 0
    optimizer.ema_decay = 0
    optimizer.eps = 1e-8
    optimizer.final_lr_ratio = 0.1
    optimizer.force_lr_ratio = 0.3
    optimizer.freeze = []
    optimizer.lr = 0.0003
    optimizer.max_skips = 100
    optimizer.revive_every = 200
    optimizer.skip_grad_norm = "auto"
    optimizer.warmup_steps = 2000
    optimizer.weight_decay = 0.01
    precision = "auto"
    recovery.grace_seconds = 120
    recovery.hang_seconds = 300
    recovery.join_seconds = 1200
    recovery.max_restarts = 3
    recovery.min_nodes = 0
    recovery.replace_seconds = 3
    recovery.silence_seconds = 10
    recovery.snapshots = true
    seed = 0
    steps = 100000
    wandb.entity = ""
    wandb.group = ""
    wandb.id = ""
    wandb.job_type = ""
    wandb.name = ""
    wandb.notes = ""
    wandb.project = ""
    wandb.tags = []
---
apiVersion: v1
kind: Service
metadata:
  name: "fact-base"
  labels: {app.kubernetes.io/name: lockstep, app.kubernetes.io/instance: "fact-base"}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: "fact-base"}
  ports: [{name: rendezvous, port: 29400}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: "fact-base"
  labels:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: "fact-base"
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # When the job gives up, each of its pods counts as a failure.
  backoffLimit: 8
  # A pod succeeds only once the run has. The Job then waits for none that is pending, or on a dead node.
  successPolicy:
    rules: [{succeededCount: 1}]
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Bad input.
      - action: FailJob
        onExitCodes: {containerName: lockstep, operator: In, values: [2]}
      # Stopped by a signal, with every step saved.
      - action: Ignore
        onExitCodes: {containerName: lockstep, operator: In, values: [75]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lockstep
        app.kubernetes.io/instance: "fact-base"
    spec:
      subdomain: "fact-base"
      restartPolicy: Never
      terminationGracePeriodSeconds: 130
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: lockstep
          image: "lockstep:0.1.0"
          command: [lockstep]
          args:
            - train
            - /etc/lockstep/config.toml
            - "--data=s3://my-bucket/data"
            - "--run=s3://my-bucket/runs/fact-base"
            - "--ranks=8"
          envFrom:
            - secretRef: {name: "lockstep-credentials", optional: true}
          env:
            - {name: WORLD_SIZE, value: "4"}
            - {name: MASTER_ADDR, value: "fact-base-0.fact-base"}
            - {name: MASTER_PORT, value: "29400"}
            - {name: LOCKSTEP_HEALTH_PORT, value: "29401"}
            - {name: LOCKSTEP_OUTCOME, value: /dev/termination-log}
            - {name: LOCKSTEP_GPUS, value: "8"}
            - name: LOCKSTEP_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: LOCKSTEP_JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
            - name: LOCKSTEP_SECRET
              valueFrom: {secretKeyRef: {name: "fact-base", key: secret, optional: true}}
            - {name: "LOCKSTEP_STORE_PATIENCE", value: "600"}
          resources:
            requests:
              cpu: 8
              memory: "128Gi"
              nvidia.com/gpu: 8
            limits:
              nvidia.com/gpu: 8
          startupProbe:
            httpGet: {path: /healthz, port: 29401}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 29401}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/lockstep, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: "fact-base"}
        # NCCL needs more than the default 64 MiB.
        - name: shared-memory
          emptyDir: {medium: Memory}

