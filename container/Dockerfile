# Build from the repository's root, most simply with container/build.sh. See docs/container.md.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG BUILD_TYPE=release

# Empty, unless `--build-context wheels=DIR` replaces it.
FROM scratch AS wheels
LABEL empty=true

# A stage of its own, so that a wrong mode fails at once and the slow stages are shared between the modes.
FROM ${BASE_IMAGE} AS mode
ARG BUILD_TYPE
RUN case "$BUILD_TYPE" in \
        release | debugoptimized | debug) echo "$BUILD_TYPE" > /mode ;; \
        *) echo "error: BUILD_TYPE is '$BUILD_TYPE'; use release, debugoptimized or debug" >&2; exit 2 ;; \
    esac

FROM ${BASE_IMAGE} AS with-python
USER root
COPY container/apt-install.sh container/pip-install.sh /opt/xferbench/libexec/
# NCCL, UCX and Mooncake reach RDMA devices through libibverbs and its providers. Mooncake also needs the last two.
RUN /opt/xferbench/libexec/apt-install.sh ca-certificates python3 python3-venv tini \
        libibverbs1 ibverbs-providers librdmacm1 libnuma1 libcurl4 \
    && python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: the base image needs Python 3.11 or later, as in Debian 12 and Ubuntu 24.04")' \
    && python3 -m venv /opt/xferbench/venv \
    && useradd --non-unique --uid 1000 --user-group --no-create-home --home-dir /tmp xferbench \
    && install -d -m 1777 /work
ENV PATH=/opt/xferbench/bin:/opt/xferbench/venv/bin:$PATH

# Apart, so that other changes to pyproject.toml leave the installed packages cached.
FROM with-python AS requirements
COPY pyproject.toml /
COPY container/requirements.py /container/
ARG SLIM=
RUN python /container/requirements.py ${SLIM:+--slim} > /requirements.txt

FROM with-python AS dependencies
# Not empty: install from the wheels alone. It is their checksum, as podman's cache ignores what a mount holds.
ARG WHEELHOUSE=
ARG SLIM=
ARG TORCH=torch
ARG TORCH_INDEX=
RUN --mount=type=bind,from=wheels,target=/mnt/wheels \
    [ -n "$SLIM" ] || /opt/xferbench/libexec/pip-install.sh ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"
COPY --from=requirements /requirements.txt /opt/xferbench/
# More requirements, separated by spaces.
ARG WITH=
# A slim image does without numpy's tests and NVRTC's alternative build, a second copy that nothing loads.
RUN --mount=type=bind,from=wheels,target=/mnt/wheels set -f \
    && if [ -z "$SLIM" ]; then set -- "$TORCH"; fi \
    && /opt/xferbench/libexec/pip-install.sh --requirement /opt/xferbench/requirements.txt "$@" $WITH \
    && if [ -n "$SLIM" ]; then \
        find /opt/xferbench/venv '(' -name 'libnvrtc*.alt.so*' -o -path '*/numpy/*tests' ')' -prune -exec rm -r {} +; \
    fi

# Apart, so that every set of packages shares the compiled cores.
FROM dependencies AS triton-source
RUN mkdir /triton && for nvidia in /opt/xferbench/venv/lib/*/site-packages/triton/backends/nvidia; do \
        [ ! -d "$nvidia" ] || cp -r "$nvidia/driver.c" "$nvidia/include" /triton; \
    done

FROM with-python AS compile
ARG WHEELHOUSE=
RUN --mount=type=bind,from=wheels,target=/mnt/wheels \
    /opt/xferbench/libexec/apt-install.sh cmake gcc libc6-dev libpython3-dev make \
    && /opt/xferbench/libexec/pip-install.sh scikit-build-core
# Compiled where the debug image keeps the sources, so that gdb finds them.
COPY . /opt/xferbench/src
ARG COMMIT=
RUN for mode in release debugoptimized debug; do \
        XFERBENCH_BUILD_MODE=$mode XFERBENCH_COMMIT=$COMMIT pip wheel --quiet --no-cache-dir --no-index --no-deps \
            --no-build-isolation --wheel-dir /built/$mode /opt/xferbench/src \
        && python -m zipfile --extract /built/$mode/*.whl /built/$mode/files \
        && install -D /built/$mode/files/xferbench/core/libxferbench.so /image/opt/xferbench/cores/$mode/libxferbench.so \
        || exit; \
    done
COPY --from=triton-source /triton /triton
RUN /opt/xferbench/src/container/triton-prebuild.sh /triton /image/opt/xferbench/triton
COPY --from=mode /mode /mode
# The installed package's own core is the default, so it also holds for Python programs that import xferbench.
RUN mode=$(cat /mode) \
    && pip install --quiet --no-cache-dir --no-index --no-deps --root /image /built/$mode/*.whl \
    && install -D /opt/xferbench/src/container/entrypoint.sh /image/opt/xferbench/bin/xferbench \
    && install -D /opt/xferbench/src/container/triton-cc.sh /image/opt/xferbench/libexec/triton-cc.sh \
    && if [ "$mode" = release ]; then \
        strip /image/opt/xferbench/cores/*/libxferbench.so \
        && find /image/opt/xferbench/venv -name '*.[ch]' ! -name xferbench.h -delete; \
    else \
        cp -a /opt/xferbench/src /image/opt/xferbench/ && chmod -R a+rX /image/opt/xferbench/src; \
    fi

FROM dependencies
ARG BUILD_TYPE
ARG SLIM=
RUN [ "$BUILD_TYPE" = release ] || /opt/xferbench/libexec/apt-install.sh gdb${SLIM:+-minimal}
# On AMD GPUs, Triton compiles C modules as it runs.
ARG ROCM=
RUN [ -z "$ROCM" ] || /opt/xferbench/libexec/apt-install.sh gcc libc6-dev libpython3-dev
COPY --from=compile /image/opt/xferbench /opt/xferbench
ARG VERSION=
ARG COMMIT=
LABEL org.opencontainers.image.title="xferbench" \
      org.opencontainers.image.description="Verified DRAM and VRAM transfer benchmarks, $BUILD_TYPE build" \
      org.opencontainers.image.version="$VERSION" \
      org.opencontainers.image.revision="$COMMIT" \
      xferbench.build.mode="$BUILD_TYPE"
# HOME and USER serve any `--user`: matplotlib and Triton write caches, and torch asks for the user's name.
ENV HOME=/tmp USER=xferbench NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /work
# tini passes signals on and reaps orphans; -s is for a shared PID namespace, where it is not process 1.
ENTRYPOINT ["tini", "-s", "--", "xferbench"]
CMD []
