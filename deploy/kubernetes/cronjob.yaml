apiVersion: batch/v1
kind: CronJob
metadata:
  name: mtdist
spec:
  schedule: "0 1 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A run that was interrupted resumes where it stopped.
      backoffLimit: 3
      # 1: the run finished, and some scans failed or are incomplete. Trying again would not help.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {containerName: mtdist, operator: In, values: [1]}
      template:
        metadata:
          labels:
            app.kubernetes.io/name: mtdist
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 120
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          initContainers:
            # Python exits with 1 if it cannot import mtdist, which the rule above must not match.
            - name: check-installation
              image: mtdist
              args: [--version]
              securityContext: &confined
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
          containers:
            - name: mtdist
              image: mtdist
              args: [run, /archive, --cohort, /results/cohort, --wait, "600"]
              env:
                - {name: DASK_SCHEDULER_ADDRESS, value: "tls://mtdist-scheduler:8786"}
              resources:
                requests: {cpu: 500m, memory: 1Gi}
                limits: {memory: 4Gi}
              securityContext: *confined
              volumeMounts:
                - {name: keys, mountPath: /etc/dask, readOnly: true}
                - {name: tmp, mountPath: /tmp}
                - {name: archive, mountPath: /archive, readOnly: true}
                - {name: results, mountPath: /results}
          volumes:
            - {name: keys, secret: {secretName: mtdist-keys, defaultMode: 0440}}
            - {name: tmp, emptyDir: {}}
            - {name: archive, persistentVolumeClaim: {claimName: ct-archive, readOnly: true}}
            - {name: results, persistentVolumeClaim: {claimName: mtdist-results}}
