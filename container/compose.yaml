# A target and an initiator in two containers. Build the image with container/build.sh first; see docs/container.md.
#   export XFERBENCH_USER=$(id -u):$(id -g)
#   docker compose -f container/compose.yaml up --exit-code-from initiator
name: xferbench

x-side: &side
  image: ${XFERBENCH_IMAGE:-xferbench:release}
  # The image is built locally and is on no registry.
  pull_policy: never
  # The same on both sides, as cma and CUDA IPC reach only into one user's processes.
  user: ${XFERBENCH_USER:-1000:1000}

services:
  target:
    <<: *side
    # Without --once: the end of this container would kill the initiator, which lives in its PID namespace.
    command: [target]
    # Loopback only, so nobody else can reach it and it needs no token.
    network_mode: none

  initiator:
    <<: *side
    command: [initiator]
    depends_on: [target]
    network_mode: service:target  # memory is handed over a socket in this namespace
    pid: service:target  # for cma and CUDA IPC
    volumes:
      - ${XFERBENCH_RESULTS:-../results}:/work/results
