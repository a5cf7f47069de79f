# A Ray cluster on AWS for raybatch: a CPU head, and GPU workers that come and go with the work.
# Checked against Ray's schema, but never launched. docs/cluster.md says what to prepare.
#
#   ray up cluster.yaml
#   ray dashboard cluster.yaml     # a tunnel from 127.0.0.1:8265 to the job server
#   raybatch submit JOB --address http://127.0.0.1:8265 -o s3://... --set resources.wait=true
#   ray down cluster.yaml
#
# Fill in each value that holds REPLACE.

cluster_name: raybatch
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  use_internal_ips: true   # reach the nodes through your VPN or a bastion host
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# The image brings CUDA and Python; the machine image needs only Docker and NVIDIA's driver.
docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: raybatch
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}   # the head runs the driver, and no model
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: REPLACE-raybatch-head}
      <<: &private
        # Ray's default image is of Ubuntu 18.04, and its driver is too old for torch.
        ImageId: ami-REPLACE   # with NVIDIA driver 580 or later; docs/cluster.md finds one
        # Name a group of your own: the one that Ray makes opens SSH to the whole internet.
        SecurityGroupIds: [sg-REPLACE]
        SubnetIds: [subnet-REPLACE]   # one that gives no public addresses
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge   # four GPUs, so a gang of up to four stays on one machine
      IamInstanceProfile: {Name: REPLACE-raybatch-worker}
      <<: *private

# The nodes need raybatch's dependencies. Its own code comes with each job.
file_mounts:
  ~/raybatch/pyproject.toml: ./pyproject.toml
  ~/raybatch/constraints.txt: ./constraints.txt
setup_commands:
  - >-
    python -c 'import sys, tomllib;
    project = tomllib.load(sys.stdin.buffer)["project"];
    print(*project["dependencies"], *project["optional-dependencies"]["lora"], sep="\n")'
    < ~/raybatch/pyproject.toml > /tmp/requirements.txt
  - pip install --requirement /tmp/requirements.txt --constraint ~/raybatch/constraints.txt
head_setup_commands:
  - pip install boto3 --constraint ~/raybatch/constraints.txt   # for the autoscaler

head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
