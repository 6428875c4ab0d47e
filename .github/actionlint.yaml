self-hosted-runner:
  labels: [cpu, gpu, tpu]
