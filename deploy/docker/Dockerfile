# From the repository's root: docker build -f deploy/docker/Dockerfile -t mtdist .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY mtdist mtdist
RUN python -m venv /opt/mtdist && /opt/mtdist/bin/pip install --no-cache-dir ".[s3]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/mtdist /opt/mtdist
# Everything that is cached goes to /tmp, so any user can run it on a read-only root.
ENV PATH=/opt/mtdist/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
RUN useradd --uid 1000 --no-create-home --home-dir /tmp mtdist
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["mtdist"]
CMD ["--help"]
