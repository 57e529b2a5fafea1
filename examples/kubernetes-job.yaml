# Four pods as one job. This file has not been run on a cluster.
#
#   kubectl create secret generic collective --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f examples/kubernetes-job.yaml
apiVersion: v1
kind: Service
metadata:
  name: trainers
spec:
  clusterIP: None  # gives pod N the name hello-N.trainers
  publishNotReadyAddresses: true
  selector:
    job-name: hello
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hello
spec:
  completionMode: Indexed  # sets JOB_COMPLETION_INDEX, which is the node rank
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    spec:
      subdomain: trainers
      restartPolicy: Never
      containers:
        - name: node
          image: your-image  # with collective-runtime and the script
          command: [python, examples/hello.py]
          env:
            - name: COLLECTIVE_NUM_NODES
              value: "4"
            - name: COLLECTIVE_ADDRESS
              value: hello-0.trainers:29400
            - name: COLLECTIVE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: collective
                  key: token
