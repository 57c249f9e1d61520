# A Ray cluster on Google Cloud: a CPU head for the driver, the record and MLflow, and Spot
# V100 workers that come and go with the work. docs/guides/cluster.md walks through it.
#
# Set project_id, put the wheel in ./dist, and then: ray up cluster.yaml
cluster_name: fedsweep
max_workers: 16
upscaling_speed: 4.0
idle_timeout_minutes: 5

# Every Ray connection needs the token, which `ray up` copies to the nodes.
auth_mode: token

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: my-project
  # You reach the head through your VPN or from a machine in the same network, and the network
  # needs Cloud NAT for nodes to install packages and for the head to download datasets.
  use_internal_ips: true

auth:
  ssh_user: ubuntu

head_node_type: head

available_node_types:
  head:
    # No CPU is offered to Ray, so shards never compete with the driver.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      # Ray gives a public address to every node type that has no interface of its own.
      networkInterfaces:
        - subnetwork: regions/us-central1/subnetworks/default
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  v100:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 8, GPU: 1, "accelerator_type:V100": 1}
    node_config:
      machineType: n1-highmem-8
      guestAccelerators:
        - {acceleratorType: nvidia-tesla-v100, acceleratorCount: 1}
      networkInterfaces:
        - subnetwork: regions/us-central1/subnetworks/default
      # A preempted VM that is only stopped drops out of Ray's list, and keeps its disk for ever.
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64

file_mounts:
  ~/dist: ./dist
  ~/constraints.txt: ./constraints.txt

# What a running sweep keeps replacing, and a copy of it does not need.
rsync_exclude: ["**/.*.partial", "**/.*.staged", "**/checkpoints", "**/mlflow.db-journal"]

initialization_commands: []

# torch 2.10 is the last release whose default wheel drives a V100. Newer ones are built for CUDA 13,
# which dropped that card.
setup_commands:
  - cloud-init status --wait || true
  - sudo apt-get update -q && sudo apt-get install -qy python3-venv
  - python3 -m venv ~/venv
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0' >> ~/.bashrc
  - grep -v '^torch' ~/constraints.txt > ~/pins.txt
  - ~/venv/bin/pip install -q -c ~/pins.txt torch==2.10.0 torchvision==0.25.0 ~/dist/fedsweep-*.whl
  # pip would skip a rebuilt wheel of the same version.
  - ~/venv/bin/pip install -q --force-reinstall --no-deps ~/dist/fedsweep-*.whl

head_setup_commands:
  - ~/venv/bin/pip install -q -c ~/pins.txt google-api-python-client

# 580 is the last driver series for the V100, and the card needs its proprietary modules.
worker_setup_commands:
  - nvidia-smi || (sudo apt-get install -qy linux-headers-$(uname -r) nvidia-driver-580-server && sudo modprobe nvidia)

# The dashboard, which takes jobs, and MLflow listen on loopback: reach them through SSH.
# Without the empty URL, Ray would still report to its makers that usage statistics are off.
head_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=
    ~/venv/bin/ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1 --disable-usage-stats
  - >-
    mkdir -p ~/mlflow && cd ~/mlflow && MLFLOW_DISABLE_TELEMETRY=true
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false setsid -f flock -n server.lock
    ~/venv/bin/mlflow server --backend-store-uri sqlite:///mlflow.db --host 127.0.0.1 --port 5000
    --workers 2 >> server.log 2>&1 < /dev/null

worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - ulimit -n 65536; ~/venv/bin/ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
