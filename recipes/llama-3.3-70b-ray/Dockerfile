ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN pip install --no-cache-dir "ray[default]==2.61.0"
