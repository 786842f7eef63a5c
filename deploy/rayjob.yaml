# Set the image (from deploy/Dockerfile) and the bucket, then:
#   kubectl create secret generic parmod-store \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: parmod
spec:
  entrypoint: >-
    parmod train ppo CartPole-v1 --steps 1M --workers 2 --threads 1
    --placement ray --store s3://my-bucket/cartpole-0
  # Any status but 0, as the 75 of a stopped job, retries on a new cluster, which resumes from the store.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # as in constraints.txt
    authOptions:
      mode: token # Ray does not start without a token, which KubeRay 1.5.1+ makes
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs the driver, and no actors
      template:
        spec:
          terminationGracePeriodSeconds: 120 # parmod's grace_seconds of 60, and time to upload
          containers:
            - name: head
              image: &image registry.example.com/parmod:0.1.0
              envFrom:
                - secretRef:
                    name: parmod-store
              resources:
                requests: &head-size { cpu: "2", memory: 4Gi }
                limits: *head-size
              lifecycle:
                # Kubernetes signals only Ray, which would kill the driver before its last checkpoint.
                preStop:
                  exec:
                    command:
                      - python
                      - -c
                      - |
                        import psutil
                        from ray.job_submission import JobSubmissionClient

                        for job in JobSubmissionClient("http://127.0.0.1:8265").list_jobs():
                            if job.status == "RUNNING" and job.driver_info:
                                driver = psutil.Process(int(job.driver_info.pid))
                                driver.terminate()
                                driver.wait()
    workerGroupSpecs:
      # A CPU for each of the job's workers, one for its agent, and one to spare.
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 30 # a lost actor is rebuilt from the last checkpoint
            containers:
              - name: worker
                image: *image
                resources:
                  requests: &worker-size { cpu: "2", memory: 4Gi }
                  limits: *worker-size
