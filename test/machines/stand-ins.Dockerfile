# Stand-ins for the images that the deployment files name: the same programs and paths, on Debian 12.
FROM debian:stand-in AS node
COPY --from=nodejs . /opt/node
COPY --from=authorities . /opt/authorities
# Empty, unless a Firecracker was given, which the build would otherwise download.
COPY --from=firecracker . /opt/coppice
ENV NODE_EXTRA_CA_CERTS=/opt/authorities/outside.crt
RUN ln -s /opt/node/bin/node /opt/node/bin/npm /opt/node/bin/npx /usr/local/bin && useradd --create-home --uid 1000 node
CMD ["node"]

FROM debian:stand-in AS temporal-user
RUN useradd --create-home --uid 1000 temporal
USER temporal

FROM temporal-user AS temporal
COPY --from=server temporal-server /usr/local/bin/
COPY --from=server entrypoint.sh /etc/temporal/
WORKDIR /etc/temporal
CMD ["bash", "/etc/temporal/entrypoint.sh"]

FROM temporal-user AS temporal-schema
COPY --from=server temporal-sql-tool /usr/local/bin/
COPY --from=server schema /etc/temporal/schema
COPY --from=cli temporal /usr/local/bin/

FROM temporal-user AS temporal-ui
COPY --from=ui . /home/ui-server
WORKDIR /home/ui-server
CMD ["./ui-server", "--env", "docker", "start"]

FROM debian:stand-in AS s3
COPY --from=seaweed weed /usr/bin/
ENTRYPOINT ["weed"]
