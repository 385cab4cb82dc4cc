# Imports a recording in 8 parts. Set the image and the two URLs, and: kubectl apply -f import.yaml
# A pod that dies is replaced, and goes on where it was. The last one to finish completes the dataset.
apiVersion: batch/v1
kind: Job
metadata:
  name: import
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  podFailurePolicy:
    rules:
      # Bad input
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels: {app.kubernetes.io/name: lockstep}
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: import
          image: IMAGE
          imagePullPolicy: IfNotPresent
          command: [lockstep, data, import, "SOURCE_URL", --out, "DATASET_URL", --parts, "8"]
          envFrom:
            - secretRef: {name: lockstep-credentials}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: downloads, mountPath: /tmp}
      volumes:
        - {name: downloads, emptyDir: {}}
