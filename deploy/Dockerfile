# From the repository's root: docker build -f deploy/Dockerfile -t gpudeck .
FROM python:3.11-slim AS build
RUN python -m venv /opt/gpudeck
WORKDIR /source
COPY requirements.txt ./
RUN /opt/gpudeck/bin/pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY dashboard dashboard
COPY fleet fleet
COPY jobs jobs
COPY static static
COPY templates templates
RUN /opt/gpudeck/bin/pip install --no-cache-dir --no-deps .

FROM python:3.11-slim
# ssh is for providers that are reached through it.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/gpudeck gpudeck \
    && install -d -o gpudeck -g gpudeck -m 700 /var/lib/gpudeck
COPY --from=build /opt/gpudeck /opt/gpudeck
ENV PATH=/opt/gpudeck/bin:$PATH GPUDECK_HOME=/var/lib/gpudeck PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /var/lib/gpudeck
VOLUME /var/lib/gpudeck
EXPOSE 8000
ENTRYPOINT ["gpudeck"]
CMD ["up", "--host", "0.0.0.0"]
