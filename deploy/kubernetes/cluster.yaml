apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: mtdist
  labels:
    app.kubernetes.io/name: mtdist # the operator copies it to the pods
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &user
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: mtdist
          command: [dask, scheduler, --host, $(POD_IP), --port, "8786"]
          args: [--dashboard-address, "$(POD_IP):8787"]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: tcp-comm, containerPort: 8786}
            - {name: http-dashboard, containerPort: 8787}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - &mount-keys {name: keys, mountPath: /etc/dask, readOnly: true}
            - &mount-tmp {name: tmp, mountPath: /tmp}
      volumes:
        - &keys {name: keys, secret: {secretName: mtdist-keys, defaultMode: 0440}}
        - &tmp {name: tmp, emptyDir: {}}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: mtdist
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard}
  worker:
    replicas: 4
    spec:
      automountServiceAccountToken: false
      securityContext: *user
      containers:
        - name: worker
          image: mtdist
          command: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1"]
          args: [--no-dashboard, --dashboard-address, "127.0.0.1:0"]
          env:
            # The operator's own value starts with tcp://.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://mtdist-scheduler:8786"}
          resources:
            limits: {cpu: "1", memory: 4Gi}
          securityContext: *confined
          volumeMounts:
            - *mount-keys
            - *mount-tmp
            - {name: archive, mountPath: /archive, readOnly: true}
            - {name: results, mountPath: /results}
      volumes:
        - *keys
        - *tmp
        - {name: archive, persistentVolumeClaim: {claimName: ct-archive, readOnly: true}}
        - {name: results, persistentVolumeClaim: {claimName: mtdist-results}}
