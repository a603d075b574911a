# Built from the top of the checkout. The last stage is Airflow with shotrelay.

ARG DEBIAN_IMAGE=debian:bookworm-slim
ARG PYTHON_IMAGE=python:3.11-slim-bookworm
ARG RUST_IMAGE=rust:1.95-slim-bookworm

FROM $RUST_IMAGE AS rust


FROM $PYTHON_IMAGE AS build
# Debian keeps only the newest version of a package, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# Behind a proxy that opens TLS, the downloads need the CAs that the host trusts.
RUN --mount=type=secret,id=build_cas \
    if [ -s /run/secrets/build_cas ]; then cat /run/secrets/build_cas >>/etc/ssl/certs/ca-certificates.crt; fi
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt PIP_CERT=/etc/ssl/certs/ca-certificates.crt
RUN pip install --no-cache-dir uv==0.13.15
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
# The containers can't write bytecode, and without it every task would compile its imports.
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never UV_PROJECT_ENVIRONMENT=/opt/shotrelay
WORKDIR /src


FROM build AS packages
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --all-extras --no-install-project


FROM build AS wheel
# The agent first, so that a change of the Python code doesn't compile it again.
COPY pyproject.toml README.md hatch_build.py ./
COPY agent agent
RUN uv build --wheel --out-dir /tmp/agent-only
COPY src src
# src/shotrelay/ links to these four.
COPY dags dags
COPY operators operators
COPY plugins plugins
COPY sql sql
RUN uv build --wheel \
    && uv venv /opt/shotrelay \
    && uv pip install --python /opt/shotrelay --no-deps dist/*.whl


# A site of the demo: sshd, and nothing of shotrelay.
FROM $DEBIAN_IMAGE AS site
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libnss-wrapper openssh-server \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
RUN install -d -m 1777 /data && install -d /home/shotrelay /etc/site
COPY --chmod=755 docker/entrypoint /opt/docker/
COPY --chmod=644 docker/demo/sshd_config /opt/docker/
ENV HOME=/home/shotrelay USER=shotrelay
USER 50000:50000
ENTRYPOINT ["/opt/docker/entrypoint"]
CMD ["/usr/sbin/sshd", "-D", "-e", "-f", "/opt/docker/sshd_config"]


FROM $PYTHON_IMAGE AS airflow
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libnss-wrapper openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its mode from here, and must suit whichever uid runs the container.
RUN install -d -m 1777 /backups /logs && install -d /data /etc/shotrelay /home/shotrelay/.ssh /home/shotrelay/.aws
COPY --from=packages /opt/shotrelay /opt/shotrelay
COPY --from=wheel /opt/shotrelay /opt/shotrelay
COPY --chmod=755 docker/entrypoint docker/health.py docker/init.py docker/demo/s3.py /opt/docker/
ENV PATH=/opt/shotrelay/bin:$PATH HOME=/home/shotrelay USER=shotrelay DO_NOT_TRACK=1
ENV AIRFLOW_HOME=/tmp/airflow SHOTRELAY_CONFIG=/etc/shotrelay/shotrelay.toml
USER 50000:50000
ENTRYPOINT ["/opt/docker/entrypoint"]
CMD ["shotrelay", "--help"]
