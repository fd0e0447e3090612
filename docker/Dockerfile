# docker build -f docker/Dockerfile -t usher .
# docker run --rm usher demo --exit
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUN_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
# The dependencies get a layer of their own, which outlasts changes to src. Cargo refuses a manifest that names absent
# benchmarks. The stand-in crate is cleaned away, or its newer files would pass for a build of the real one.
RUN sed -i '/^\[\[bench\]\]/,/^$/d' Cargo.toml \
    && mkdir src && touch src/lib.rs src/main.rs \
    && cargo build --release --locked --lib \
    && cargo clean --release --locked --package usher-gateway \
    && rm -r src
COPY src src
RUN cargo build --release --locked

FROM ${RUN_IMAGE}
COPY --from=build /build/target/release/usher /usr/local/bin/
# For gateways and engines that are reached over HTTPS. It comes second: on a base that has the file already, Docker's
# classic builder fails at the next COPY.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
RUN install -d -o 65532 -g 65532 /var/lib/usher
USER 65532:65532
# usher.db, with the signing key, is made here.
WORKDIR /var/lib/usher
VOLUME /var/lib/usher
EXPOSE 8080 8081 9001
ENTRYPOINT ["usher"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
