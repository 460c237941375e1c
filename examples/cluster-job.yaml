# One pod on each of four nodes. For another count, change completions, parallelism and WORLD_SIZE together.
#
#   head -c 32 /dev/urandom | base64 | kubectl create secret generic xferbench --from-file=token=/dev/stdin
#   kubectl apply -f examples/cluster-job.yaml
#   kubectl logs -f --tail=-1 -l job-name=xferbench,batch.kubernetes.io/job-completion-index=0
apiVersion: v1
kind: Service
metadata:
  name: xferbench
spec:
  clusterIP: None  # gives pod 0 the name xferbench-0.xferbench
  publishNotReadyAddresses: true
  selector:
    job-name: xferbench
---
apiVersion: batch/v1
kind: Job
metadata:
  name: xferbench
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 0  # a pod that fails is not started again, and the others finish
  activeDeadlineSeconds: 1800
  template:
    spec:
      subdomain: xferbench
      restartPolicy: Never
      automountServiceAccountToken: false
      hostNetwork: true  # the nodes' own NICs; without it, the pod network is measured
      dnsPolicy: ClusterFirstWithHostNet
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  job-name: xferbench
      containers:
        - name: xferbench
          image: xferbench:release  # push it to your registry, and name it here
          # To keep the result file, mount a volume at /work/results.
          args: [cluster, --rendezvous, "xferbench-0.xferbench:29501", --timeout, "120"]
          env:
            - name: WORLD_SIZE
              value: "4"
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: XFERBENCH_TOKEN
              valueFrom:
                secretKeyRef:
                  name: xferbench
                  key: token
          # For GPUs and RDMA, ask for them as your device plug-ins name them, and add the capability IPC_LOCK:
          # resources: {limits: {nvidia.com/gpu: 8, rdma/hca: 1}}
