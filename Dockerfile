FROM python:3.12-slim AS build

# cuda12 or cuda13. Either brings its libraries as wheels, so the host needs only a driver.
ARG CUDA=cuda12
COPY . /source
RUN python -m venv /opt/gemmtune \
    && /opt/gemmtune/bin/pip install --no-cache-dir "/source[server,${CUDA}]"


FROM python:3.12-slim

COPY --from=build /opt/gemmtune /opt/gemmtune
ENV PATH=/opt/gemmtune/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

RUN useradd --create-home --uid 10001 gemmtune
USER 10001
WORKDIR /home/gemmtune
# Made here, so that a volume mounted on it belongs to this user.
RUN mkdir .cache

EXPOSE 50051 8051
ENTRYPOINT ["gemmtune"]
CMD ["--help"]
