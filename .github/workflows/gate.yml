name: Performance gate

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      reset:
        description: Start the baseline anew, after a change of hardware or an accepted slowdown
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  gate:
    # Code from a fork must not run on the project's own machine.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, "${{ vars.GPU_RUNNER_LABEL || 'gpu' }}"]
    timeout-minutes: 30
    env:
      GATE_MODE: ${{ inputs.reset && '--reset' || '--record' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Fetch the baseline
        uses: actions/cache/restore@v4
        with:
          path: results/runs/gate/baseline
          key: gate-baseline-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: gate-baseline-

      - name: Measure and compare
        run: .ci/gate "$GATE_MODE"
        env:
          GATE_FLOORS: .ci/gpu-floors.toml

      - name: Keep the baseline
        if: github.ref == 'refs/heads/main'
        uses: actions/cache/save@v4
        with:
          path: results/runs/gate/baseline
          key: gate-baseline-${{ github.run_id }}-${{ github.run_attempt }}

      - name: Store the result
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: gate-${{ github.run_attempt }}
          path: results/runs/gate/latest
