# The smoke job for the Dask operator, which starts a cluster for it and removes that afterwards.
# It needs the image from the Dockerfile, the secret distrag-tls and the volume claim distrag-shared.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: distrag
spec:
  job:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: job
          image: &image distrag:latest # replace it with the name that you pushed
          args: [python, /opt/distrag/cluster/smoke.py, /shared]
          env:
            # The operator's own value begins with tcp://.
            - &address { name: DASK_SCHEDULER_ADDRESS, value: "tls://distrag-scheduler:8786" }
            - &device { name: DASK_DISTRAG__DEVICE, value: cuda }
            # The job starts once the scheduler is up and has this many workers: `replicas` below.
            - { name: DISTRAG_WORKERS, value: "2" }
          volumeMounts: &mounts
            - { name: shared, mountPath: /shared }
            - { name: tls, mountPath: /tls, readOnly: true }
          securityContext: &unprivileged
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          resources:
            requests: { cpu: "1", memory: 4Gi }
      volumes: &volumes
        - name: shared
          persistentVolumeClaim: { claimName: distrag-shared }
        - name: tls
          secret: { secretName: distrag-tls }
  cluster:
    spec:
      scheduler:
        spec:
          automountServiceAccountToken: false
          containers:
            - name: scheduler
              image: *image
              args: [scheduler]
              volumeMounts: *mounts
              securityContext: *unprivileged
              resources:
                requests: { cpu: "1", memory: 4Gi }
          volumes: *volumes
        # It has no port for the dashboard, which `kubectl port-forward` reaches on the pod itself.
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: distrag
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, protocol: TCP, port: 8786 }
      worker:
        replicas: 2 # change DISTRAG_WORKERS with it
        spec:
          automountServiceAccountToken: false
          containers:
            - name: worker
              image: *image
              args: [worker, --name, $(DASK_WORKER_NAME)]
              env: [*address, *device]
              volumeMounts: *mounts
              securityContext: *unprivileged
              resources:
                requests: { cpu: "2" }
                limits: { memory: 32Gi, nvidia.com/gpu: "1" } # the schema takes only strings
          volumes: *volumes
