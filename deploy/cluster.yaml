# ray up deploy/cluster.yaml, then ray dashboard deploy/cluster.yaml for a tunnel to port 8265.
# Set the Docker image, the region and the AMI. The head's role needs access to the store's bucket.
# The machines suit models of up to 7B weights: each has 64 GB of memory, and a worker's GPU 48 GB.
cluster_name: landscape
auth_mode: token
max_workers: 16
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/landscape-service:0.1.0
  container_name: landscape

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # The head runs the driver alone.
    node_config:
      InstanceType: r6i.2xlarge
      # Ray's default is too old for CUDA 13. Give your region's newest
      # "Deep Learning Base OSS Nvidia Driver GPU AMI", which also has Docker.
      ImageId: &ami ami-00000000000000000
      BlockDeviceMappings: &disk
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 300 } }
  spot_gpu:
    min_workers: 0
    max_workers: 16
    resources: { CPU: 8, GPU: 1 }
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
      InstanceMarketOptions: { MarketType: spot }

setup_commands: []
head_setup_commands: []

# The dashboard listens on the head's loopback, so only an SSH tunnel reaches it.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
