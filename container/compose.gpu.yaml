# Adds GPUs and what CUDA IPC needs:
#   docker compose -f container/compose.yaml -f container/compose.gpu.yaml up --exit-code-from initiator
x-side: &side
  ipc: host
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  target: *side
  initiator: *side
