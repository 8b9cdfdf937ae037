"""Installs and builds what the chosen cases need. What is already in place costs nothing."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .model import Case, ComparisonError, Tool, Venue

BENCHES = Path(__file__).resolve().parent.parent
ROOT = BENCHES.parent
CACHE = Path(os.environ.get("VERBLINE_PEERS", Path.home() / ".cache/verbline-peers")).resolve()
RUST_PEERS_TARGET = CACHE / "rs/target"
UCX_PERFTEST = CACHE / "ucx/bin/ucx_perftest"


def rust_peer(name: str) -> Path:
    return RUST_PEERS_TARGET / "release" / name


def built_verbline() -> Path:
    """Where cargo puts the program, whatever CARGO_TARGET_DIR and its configuration say."""
    metadata = json.loads(_run("cargo", "metadata", "--no-deps", "--format-version=1"))
    return Path(metadata["target_directory"], "release/verbline")


def built_grpc_example() -> Path:
    return built_verbline().with_name(Tool.GRPC_EXAMPLE.value)


def built_model_calls() -> str:
    """Cargo names a benchmark's program only when asked to build it, which is quick once built."""
    messages = _run("cargo", "bench", "--no-run", "--bench=model_calls", "--message-format=json")
    return str(json.loads(messages.splitlines()[-2])["executable"])


def build_verbline() -> None:
    _run("cargo", "build", "--release", "--package=verbline-cli")


def install_for(cases: Sequence[Case]) -> None:
    tools = {tool for case in cases for tool in case.needs}
    _debian("ip", package="iproute2")
    for tool in tools & {Tool.STRACE, Tool.VALGRIND}:
        _debian(tool.value, package=tool.value)
    if Tool.RUST_PEERS in tools:
        manifest = f"--manifest-path={BENCHES / 'peers/Cargo.toml'}"
        _run("cargo", "build", "--release", "--locked", manifest, "--target-dir", RUST_PEERS_TARGET)
    if Tool.MODEL_CALLS in tools:
        built_model_calls()
    if Tool.GRPC_EXAMPLE in tools:
        _run("cargo", "build", "--release", f"--package={Tool.GRPC_EXAMPLE.value}")
    if Tool.UCX in tools and not UCX_PERFTEST.exists():
        # Debian's UCX is years older, and its server uses the client's device whatever it is told.
        _run("micromamba", "create", "-y", "-q", "-p", CACHE / "ucx", "-c", "conda-forge", "ucx")
    if any(case.venue is Venue.GUEST for case in cases):
        _run(ROOT / "lab/setup")


def _debian(program: str, package: str) -> None:
    if shutil.which(program) is None:
        print(f"installing the Debian package {package}, which needs root", file=sys.stderr)
        _run("apt-get", "update", "-qq")
        _run("apt-get", "install", "-qq", "--no-install-recommends", package)


def _run(*command: str | Path) -> str:
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True)
    except FileNotFoundError as cause:
        raise ComparisonError(f"{command[0]} is not on the PATH; install it") from cause
    except subprocess.CalledProcessError as cause:
        raise ComparisonError(f"{command[0]} ended with status {cause.returncode}") from cause
