# ray up deploy/cluster.yaml, then ray dashboard deploy/cluster.yaml for a tunnel to port 8265.
# Set the image and the region. The head's instance role needs access to the store's bucket.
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
      InstanceType: m6i.xlarge
  spot_gpu:
    min_workers: 0
    max_workers: 16
    resources: { CPU: 4, GPU: 1 }
    node_config:
      InstanceType: g5.xlarge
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
