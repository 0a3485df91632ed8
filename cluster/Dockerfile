# From the repository's root: docker build -f cluster/Dockerfile -t distrag .
# The extras bring CUDA's libraries and the host brings the driver, so the base needs neither.
FROM python:3.12-slim-bookworm

# cuda12 or cuda13, to suit the hosts' driver; empty for the CPU.
ARG EXTRAS=cuda13
WORKDIR /opt/distrag
COPY pyproject.toml constraints.txt README.md ./
COPY distrag distrag
RUN pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && useradd --create-home --uid 1000 distrag
COPY cluster cluster

# Numba and CuPy keep their compiled kernels under the home folder.
USER 1000
WORKDIR /home/distrag
RUN distrag warmup --device cpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility DISTRAG_SHARED=/shared DISTRAG_TLS=/tls
ENTRYPOINT ["/opt/distrag/cluster/run.sh"]
