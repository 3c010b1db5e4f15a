# kubectl apply -f deploy/rayjob.yaml
# Set the image, the job and the output, and match the spot labels to your cloud's.
# It needs KubeRay 1.5.1 or later, for `authOptions`. The sizes suit models of up to 7B weights.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: landscape
spec:
  # A retry builds a new cluster and runs this again, which resumes the store.
  entrypoint: >-
    landscape run /home/ray/jobs/kmeans.toml --address auto
    --output s3://my-bucket/kmeans.zarr --set execution.gpus_per_worker=1
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      serviceType: ClusterIP # Reach the dashboard with kubectl port-forward.
      rayStartParams:
        num-cpus: "0" # The head runs the driver alone.
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: registry.example.com/landscape-service:0.1.0
              envFrom:
                - secretRef:
                    name: landscape-s3 # Only the driver reads inputs and writes the store.
              resources:
                limits: { cpu: "4", memory: 64Gi, ephemeral-storage: 100Gi }
    workerGroupSpecs:
      - groupName: spot-gpu
        replicas: 0 # The job asks for as many as its work is worth.
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            nodeSelector:
              cloud.google.com/gke-spot: "true"
            tolerations:
              - { key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule }
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: worker
                image: registry.example.com/landscape-service:0.1.0
                resources:
                  limits: { cpu: "8", memory: 64Gi, ephemeral-storage: 60Gi, nvidia.com/gpu: "1" }
