# docker build -f docker/Dockerfile -t usher .
# docker run --rm -p 127.0.0.1:8080:8080 usher demo --listen 0.0.0.0:8080
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUN_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
COPY benches benches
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
EXPOSE 8080 9001
ENTRYPOINT ["usher"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
