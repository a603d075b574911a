# Built from the top of the checkout. The last stage is Airflow with shotrelay.

FROM rust:1.95-slim-bookworm AS rust


FROM python:3.11-slim-bookworm AS build
# Debian keeps only the newest version of a package, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv==0.13.15
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
# The containers can't write bytecode, and without it every task would compile its imports.
ENV UV_PROJECT_ENVIRONMENT=/opt/shotrelay UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --all-extras --no-install-project
COPY README.md hatch_build.py ./
COPY agent agent
COPY src src
# src/shotrelay/ links to these four.
COPY dags dags
COPY operators operators
COPY plugins plugins
COPY sql sql
RUN uv sync --frozen --no-dev --all-extras --no-editable


# A site of the demo: sshd, and nothing of shotrelay.
FROM debian:bookworm-slim AS site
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


FROM python:3.11-slim-bookworm AS airflow
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libnss-wrapper openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its mode from here, and must suit whichever uid runs the container.
RUN install -d -m 1777 /backups /logs && install -d /data /etc/shotrelay /home/shotrelay/.ssh
COPY --from=build /opt/shotrelay /opt/shotrelay
COPY --chmod=755 docker/entrypoint docker/health.py docker/init.py docker/demo/s3.py /opt/docker/
ENV PATH=/opt/shotrelay/bin:$PATH HOME=/home/shotrelay USER=shotrelay DO_NOT_TRACK=1
ENV AIRFLOW_HOME=/tmp/airflow SHOTRELAY_CONFIG=/etc/shotrelay/shotrelay.toml
USER 50000:50000
ENTRYPOINT ["/opt/docker/entrypoint"]
CMD ["shotrelay", "--help"]
