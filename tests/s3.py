"""A real S3 server on loopback. Tests reach it inside `with s3(endpoint):`, and it has one bucket, "bucket"."""

import os
from contextlib import contextmanager

import fsspec
import pytest


@contextmanager
def s3(endpoint):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        yield fsspec.filesystem("s3")


@contextmanager
def s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with s3(address) as fs:
        fs.mkdir("bucket")
    yield address
    server.stop()


@pytest.fixture(scope="session")
def endpoint():
    with s3_server() as address:
        yield address
