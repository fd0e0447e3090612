# The usher image, for gateways and sidecars. Build and try it from the repository's root:
#
#   docker build -f docker/Dockerfile -t usher .
#   docker run --rm usher demo --exit
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUN_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
# Build the dependencies with an empty crate first, so that their layer stays cached when src changes.
# The benchmarks are removed from the manifest, because Cargo refuses targets whose files are missing.
# The empty crate's output is cleaned, or Cargo would take it for an up-to-date build of the real one.
RUN sed -i '/^\[\[bench\]\]/,/^$/d' Cargo.toml \
    && mkdir src && touch src/lib.rs src/main.rs \
    && cargo build --release --locked --lib \
    && cargo clean --release --locked --package usher-gateway \
    && rm -r src
COPY src src
RUN cargo build --release --locked

FROM ${RUN_IMAGE}
COPY --from=build /build/target/release/usher /usr/local/bin/
# usher needs these root certificates to call gateways and engines over HTTPS. Keep this COPY last:
# if the base image already has the file, Docker's classic builder fails at the next COPY.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
RUN install -d -o 65532 -g 65532 /var/lib/usher
USER 65532:65532
# The gateway creates its database here. That file, usher.db, holds the key that signs tickets.
WORKDIR /var/lib/usher
VOLUME /var/lib/usher
EXPOSE 8080 8081 9001
ENTRYPOINT ["usher"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
