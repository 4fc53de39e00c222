# From the repository's root: docker build -f deploy/Dockerfile -t stepwatch .
# For the watcher alone, with no CUDA, add --target watch.

# This base has NVRTC, cuBLAS and NCCL. For the CPU alone, pass --build-arg BASE=ubuntu:24.04.
ARG BASE=nvidia/cuda:13.0.1-runtime-ubuntu24.04

FROM rust:1.95-bookworm AS build-watch
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out --no-default-features --features watch,otel

FROM debian:bookworm-slim AS watch
COPY --from=build-watch /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build-watch /out/bin/stepwatch /usr/local/bin/
USER 10001:10001
ENV STEPWATCH_HOST=0.0.0.0
EXPOSE 7080
ENTRYPOINT ["stepwatch"]
CMD ["watch"]

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out

FROM ${BASE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/stepwatch /usr/local/bin/
RUN install -d -o 10001 -g 10001 /cache
USER 10001:10001
# Models and compiled kernels both go under /cache.
ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache STEPWATCH_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["stepwatch"]
CMD ["serve"]
