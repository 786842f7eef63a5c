# From the repo's root: docker build -f deploy/Dockerfile -t parmod [--build-arg EXTRAS=ray,s3,mujoco] .
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget. tini passes signals on, and reaps orphaned children.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 parmod

ARG EXTRAS=ray,s3,redis
WORKDIR /opt/parmod
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY parmod parmod
# No venv, since KubeRay may start a login shell, which resets PATH. ray[default] adds Ray's job server.
RUN case ",$EXTRAS," in *,ray,*) set -- "ray[default]" ;; esac \
    && pip install --no-cache-dir -c constraints.txt ".${EXTRAS:+[$EXTRAS]}" "$@" \
    && rm -rf build parmod.egg-info

ENV PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/parmod
ENTRYPOINT ["tini", "--", "parmod"]
CMD ["--help"]
