# One image for every role. docs/containers.md explains the arguments.
ARG BASE=python:3.12-slim
FROM ${BASE}

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1

# The dependencies come before the source, so that editing it rebuilds only the last steps.
COPY deploy/versions.txt /source/
# PyPI's torch brings several GB of CUDA libraries; this index has the CPU build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint /source/versions.txt --no-deps --index-url "${TORCH_INDEX}" torch

ARG EXTRAS="images postgres"
COPY pyproject.toml /source/
RUN python -c "import sys, tomllib; project = tomllib.load(sys.stdin.buffer)['project']; \
extras = (r for name in sys.argv[1:] for r in project['optional-dependencies'][name]); \
print('hatchling', *project['dependencies'], *extras, sep='\n')" ${EXTRAS} \
        < /source/pyproject.toml > /source/requirements.txt \
    && pip install --constraint /source/versions.txt --requirement /source/requirements.txt

COPY . /source
# A new volume takes the owner and the mode of the folder that it is mounted on.
RUN pip install --no-deps --no-build-isolation /source \
    && rm -r /source \
    && useradd --uid 10001 --home-dir /data --shell /usr/sbin/nologin wardsum \
    && install -d -o wardsum -g wardsum -m 700 \
        /data /parties/aggregator /parties/researcher \
        /parties/hospital-1 /parties/hospital-2 /parties/hospital-3

USER 10001:10001
WORKDIR /data
ENV WARDSUM_HOME=/data/home NUMBA_CACHE_DIR=/data/.cache/numba PYTHONUNBUFFERED=1
ENTRYPOINT ["wardsum"]
CMD ["--help"]
