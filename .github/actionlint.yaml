self-hosted-runner:
  labels: [cpu, gpu, rocm, tpu]
