# The volume for sweep folders and datasets. It is apart from the job, so deleting a job keeps it.
# Only the head mounts it. Its storage class must have working file locks, as block storage does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fedsweep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
