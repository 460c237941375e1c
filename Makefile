PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A CUDA or TORCH that was given once holds until another is given.
GIVEN := $(CUDA)$(TORCH)
EARLIER := $(if $(GIVEN),,$(shell cat $(VENV)/.choice 2>/dev/null))
# CUDA 13 needs NVIDIA's driver 580. Without a driver, either will do.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9]*')
CUDA ?= $(or $(firstword $(EARLIER)),$(shell test "$(DRIVER)" -lt 580 2>/dev/null && echo 12 || echo 13))
$(if $(filter 12 13,$(CUDA)),,$(error CUDA is '$(CUDA)'; give CUDA=12 or CUDA=13))
# The torch to install: any pip requirement. PyPI's are built for CUDA 13 from 2.11 on.
TORCH ?= $(or $(wordlist 2,99,$(EARLIER)),$(if $(filter 12,$(CUDA)),torch==2.10.0,torch==2.13.0))
NIXL_EXTRA := $(if $(filter 12,$(CUDA)),nixl-cu12,nixl)
# Else every process that a test starts would compile its sources anew.
unexport PYTHONDONTWRITEBYTECODE
MODE := $(or $(XFERBENCH_BUILD_MODE),release)
CORE_SOURCES := $(wildcard xferbench/core/*.[ch] xferbench/core/CMakeLists.txt backends/*.[ch])
SCRIPTS := .ci/run .ci/gate $(wildcard container/*.sh benchmarks/*.sh examples/*.sh tests/*.sh tests/fixtures/*/*.sh)
TEST_PROGRAMS := cmake ip:iproute2 nft:nftables pgrep:procps etcd:etcd-server shellcheck \
                 aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu aarch64-linux-gnu-gcc:libc6-dev-arm64-cross
# Mooncake's wheel needs these packages' libraries.
TEST_PROGRAMS += ibv_devices:ibverbs-utils ibv_devices:ibverbs-providers numactl curl
# The stand-in for libibverbs is built on its real headers.
TEST_PROGRAMS += /usr/include/infiniband/verbs.h:libibverbs-dev c++:g++
SYSTEM_PROGRAMS := ip:iproute2 pgrep:procps sshd:openssh-server ssh:openssh-client mpirun.openmpi:openmpi-bin
SYSTEM_PROGRAMS += mpiexec.hydra:mpich slurmctld slurmd srun:slurm-client munged:munge
SYSTEM_PROGRAMS += qemu-system-x86_64:qemu-system-x86 busybox:busybox-static depmod:kmod ib_write_bw:perftest

.PHONY: run install develop lint test test-long test-system test-container benchmark clean FORCE

run: install
	$(BIN)/xferbench run --plot results/runs/latest.png $(ARGS)

# An editable install has no bytecode, and where Python may not write it every start would compile the sources.
install: $(VENV)/.core
	@$(BIN)/python -m compileall -q xferbench backends

develop: install $(VENV)/.tools
	tests/install-programs.sh $(TEST_PROGRAMS)

lint: develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	if command -v shellcheck >/dev/null; then shellcheck $(SCRIPTS); fi

test: lint
	$(BIN)/pytest --numprocesses 2 $(ARGS)

test-long: develop
	$(BIN)/pytest --numprocesses 2 -m long $(ARGS)

test-system: develop
	tests/install-programs.sh $(SYSTEM_PROGRAMS)
	tests/fetch-guest-kernel.sh build/guest-kernel
	tests/install-stores.sh
	$(BIN)/pytest --numprocesses 2 -m 'system and not long'
	$(BIN)/pytest tests/system_tests $(ARGS)

test-container: install $(VENV)/.tools
	XFERBENCH_TEST_TORCH='$(TORCH)' $(BIN)/pytest --capture=no tests/container/images.py tests/container/installs.py $(ARGS)

benchmark: install $(VENV)/.tools
	benchmarks/install-peers.sh
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(VENV)/.choice: FORCE
	@mkdir -p $(VENV); choice='$(if $(GIVEN),$(CUDA) $(TORCH),$(EARLIER))'; test "$$choice" = "$$(cat $@ 2>&1)" || echo "$$choice" > $@

$(VENV)/.dependencies: pyproject.toml $(VENV)/.choice
	@echo 'Installing $(TORCH) for CUDA $(CUDA) (NVIDIA driver: $(or $(DRIVER),none)), which may take gigabytes. Set CUDA or TORCH to choose.'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' scikit-build-core --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.dependencies
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev,s3,azure,$(NIXL_EXTRA),mooncake]'
	touch $@

# The core is rebuilt when the mode or the commit changes, since results record both.
$(VENV)/.build-id: FORCE | $(VENV)/.dependencies
	@id="$(MODE) $$(git rev-parse HEAD 2>/dev/null)"; test "$$id" = "$$(cat $@ 2>/dev/null)" || echo "$$id" > $@

$(VENV)/.core: $(VENV)/.dependencies $(VENV)/.build-id $(CORE_SOURCES)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
