# One image for every role. From the repository's root: docker build -f infra/Dockerfile -t coppice .
FROM node:22-bookworm-slim AS package
WORKDIR /source
COPY . .
RUN npm ci --ignore-scripts && node bin/compile.js && npm pack --ignore-scripts --pack-destination /tmp
# From the lock file, which an install of the tarball would not follow.
WORKDIR /package
RUN tar --extract --gzip --strip-components=1 --no-same-owner --file /tmp/coppice-*.tgz \
  && cp /source/package-lock.json . && npm ci --omit=dev --ignore-scripts

FROM node:22-bookworm-slim
COPY --from=package /package /usr/local/lib/coppice
# curl is for Compose's health checks.
RUN apt-get update && apt-get install -y --no-install-recommends tini curl ca-certificates \
  && ln -s /usr/local/lib/coppice/bin/coppice.js /usr/local/bin/coppice \
  && COPPICE_CACHE_DIR=/opt/coppice coppice setup --image \
  && ln -s /opt/coppice/firecracker-*/firecracker /opt/coppice/firecracker-*/jailer /usr/local/bin/ \
  && rm -rf /tmp/* /var/lib/apt/lists/*
# A host makes its guests' kernel and base image here at its first start.
ENV COPPICE_DATA_DIR=/var/lib/coppice COPPICE_CACHE_DIR=/var/lib/coppice/cache
# VMMs outlive the worker that started them, so something has to reap them.
ENTRYPOINT ["tini", "--", "coppice"]
