# A sweep as a job of KubeRay 1.5.1 or later. Set both images, and then:
#   kubectl apply -f workflows/kubernetes/volume.yaml
#   kubectl create configmap fedsweep-config --from-file=sweep.yaml=configs/paper.yaml
#   kubectl apply -f workflows/kubernetes/rayjob.yaml
# To resume, delete the job and apply it again. Finished runs and checkpoints are on the volume.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fedsweep
spec:
  # The driver runs on the head. gpus_per_task is given because no GPU node may be running yet.
  entrypoint: >-
    fedsweep run /config/sweep.yaml --out /data/sweep --address auto
    --set resources.gpus_per_task=0.25
  shutdownAfterJobFinishes: true
  # If the head is lost, KubeRay starts a new cluster, and the same command resumes the sweep.
  backoffLimit: 3
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      rayStartParams:
        # No CPU is offered to Ray, so shards never compete with the driver.
        num-cpus: "0"
      template:
        spec:
          restartPolicy: Never
          securityContext:
            fsGroup: 1000
          containers:
            - name: head
              image: REGISTRY/fedsweep:0.2.0
              env:
                - {name: FEDSWEEP_DATA, value: /data/datasets}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: config, mountPath: /config, readOnly: true}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: fedsweep}
            - name: config
              configMap: {name: fedsweep-config}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: REGISTRY/fedsweep:0.2.0
                # Four shards share the card, and each takes one core.
                resources:
                  requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
