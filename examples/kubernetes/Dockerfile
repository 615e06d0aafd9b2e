# Build it in a clone that also has your worker.py and model.py:
#   docker build --file examples/kubernetes/Dockerfile --tag my-training .
FROM python:3.11-slim
COPY pyproject.toml README.md /paramhub/
COPY src /paramhub/src
RUN pip install --no-cache-dir /paramhub
WORKDIR /job
COPY worker.py model.py ./
# A short job compiles the kernels into the image, which spares each new container half a minute.
RUN paramhub run --workers 2 worker.py
