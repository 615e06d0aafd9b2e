"""`paramhub serve` and `paramhub resize`."""

import contextlib
import logging
import os
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

import paramhub as ph
from paramhub._cli.options import MemoryLimit, NoEncrypt, Servers, SpillDir, Sync, Workers, parse_sync
from paramhub._cli.run import (
    CheckpointEvery,
    Checkpoints,
    DeltaSeconds,
    InitFrom,
    Metrics,
    Plugins,
    Replicas,
    import_plugins,
    parse_checkpoints,
)

TokenFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A file with the cluster's token. [default: the variable PARAMHUB_TOKEN]"),
]
TlsCa = Annotated[
    Path | None, typer.Option(metavar="FILE", envvar="PARAMHUB_TLS_CA", help="The TLS certificate to trust.")
]
_CLUSTER_OPTIONS = (
    *("workers", "servers", "sync", "replicas", "seed", "timeout"),
    *("checkpoints", "checkpoint_every", "delta_seconds", "init_from", "state", "server_port", "metrics"),
)


def serve(
    context: typer.Context,
    join: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Join this cluster as a further server.")] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Where to bind. [default: a free port on loopback, or on the way to --join]"
        ),
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="The address that others call, if it differs.")
    ] = None,
    token_file: TokenFile = None,
    tls_certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own certificate for TLS, as a PEM file.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate's key, if it is in another file.")
    ] = None,
    tls_ca: TlsCa = None,
    no_encrypt: NoEncrypt = False,
    plugin: Plugins = None,
    log_level: Annotated[
        Literal["debug", "info", "warning"], typer.Option(help="How much to log on standard error.")
    ] = "info",
    memory_limit: MemoryLimit = None,
    spill_dir: SpillDir = None,
    workers: Workers = 2,
    servers: Servers = 1,
    sync: Sync = "bsp",
    replicas: Replicas = 1,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The seed for the tables' initial rows.")] = 0,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a silent process.")] = 60,
    checkpoints: Checkpoints = None,
    checkpoint_every: CheckpointEvery = 1000,
    delta_seconds: DeltaSeconds = None,
    init_from: InitFrom = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the journal here, so that the cluster outlives a kill of this process."),
    ] = None,
    server_port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="PORT", help="The first server's port; 0 picks a free one.")
    ] = 0,
    metrics: Metrics = None,
) -> None:
    """Run the coordinator and a first server, or a further server.

    Prints its address, and runs until SIGTERM or Ctrl-C. The options from --workers on describe the whole cluster, and
    do not go with --join. The first process makes a new token if --token-file does not exist. A further server takes
    the first one's --memory-limit and --spill-dir, unless it has its own.

    \b
    Example:
      paramhub serve --listen 10.0.0.1:7400 --servers 2 --workers 4 --token-file token
      paramhub serve --join 10.0.0.1:7400 --token-file token
    """
    from paramhub._cluster import standalone
    from paramhub._core.settings import ClusterConfig, MemorySettings
    from paramhub._transport.credentials import Credentials

    for name in _CLUSTER_OPTIONS if join is not None else ():
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise ValueError(f"--{name.replace('_', '-')} is for the first `paramhub serve`, not for one with --join")
    if not tls_certificate and (tls_key or tls_ca):
        raise ValueError("with --tls-key, --tls-ca or PARAMHUB_TLS_CA, a server needs --tls-certificate too")
    if tls_certificate and no_encrypt:
        raise ValueError("--tls-certificate encrypts every connection, so it does not go with --no-encrypt")
    (memory := MemorySettings.of(memory_limit, spill_dir)).make_spill_dir()
    config = ClusterConfig(
        workers, servers, parse_sync(sync), seed, "auto", timeout, ph.BalanceCheck(), replicas, not no_encrypt, memory
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("paramhub").setLevel(log_level.upper())
    if token_file and join is None:
        _make_token(token_file)
    authority, certificate, key = (str(path) if path else None for path in (tls_ca, tls_certificate, tls_key))
    credentials = Credentials(
        read_token(token_file), b"", authority or certificate, certificate, key, encrypt=not no_encrypt
    )
    import_plugins(plugin)
    if join is not None:
        standalone.serve_joined(join, credentials, listen, advertise, _print_address, memory)
    else:
        storage = standalone.Storage(parse_checkpoints(checkpoints, checkpoint_every, delta_seconds), state, init_from)
        addresses = standalone.Addresses(listen or "127.0.0.1:0", advertise, server_port, metrics)
        standalone.serve_first(config, storage, credentials, addresses, _print_address)


def resize(
    servers: Annotated[int, typer.Option(min=1, metavar="N", help="The new number of servers.")],
    address: Annotated[
        str | None, typer.Argument(metavar="ADDRESS", help="HOST:PORT. [default: PARAMHUB_ADDRESS]")
    ] = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for the connection.")] = 10,
) -> None:
    """Change the number of servers during training.

    It returns when the data has moved. To grow a cluster that was started by hand, first start the new servers with
    `serve --join`. Servers that are not needed any more exit with 0.

    \b
    Example:
      paramhub resize 10.0.0.1:7400 --servers 4 --token-file token
    """
    from paramhub._protocol import control
    from paramhub._transport.endpoint import Endpoint
    from paramhub._transport.membership import Membership

    endpoint = replace(Endpoint.given(address, read_token(token_file), tls_ca, timeout), patient=False)
    membership = Membership(endpoint, "reader")  # A member repeats its call if the coordinator restarts.
    try:
        membership.call(control.Resize(servers), control.Reached)
    finally:
        membership.close("the resize has ended")


def read_token(file: Path | None) -> str:
    token = (file.read_text(errors="replace") if file else os.environ.get("PARAMHUB_TOKEN", "")).strip()
    if not token:
        raise ValueError(f"{file} holds no token" if file else "a token is needed: set PARAMHUB_TOKEN, or --token-file")
    return token


def _make_token(file: Path) -> None:
    with contextlib.suppress(FileExistsError):
        with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
            print(secrets.token_hex(24), file=stream)
        logging.getLogger("paramhub").info("wrote a new token to %s", file)


def _print_address(address: str) -> None:
    print(address, flush=True)
