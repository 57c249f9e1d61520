# A pod that only mounts the volume, so that `kubectl cp` can copy the results once a job has ended.
apiVersion: v1
kind: Pod
metadata:
  name: fedsweep-fetch
spec:
  restartPolicy: Never
  containers:
    - name: idle
      image: busybox:1.37
      command: [sleep, "86400"]
      volumeMounts:
        - {name: data, mountPath: /data, readOnly: true}
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: fedsweep
