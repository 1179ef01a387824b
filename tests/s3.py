"""An S3 server on loopback."""

import contextlib
import os
from unittest import mock

import boto3
import fsspec
import httpx
from moto.server import ThreadedMotoServer


@contextlib.contextmanager
def s3_server():
    """Yields a client of it. This process and its children then reach only this server, which has `bucket`."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    options = {"s3": {"endpoint_url": endpoint, "key": "test", "secret": "test"}}
    try:
        with mock.patch.dict(os.environ, environment), mock.patch.dict(fsspec.config.conf, options):
            client = boto3.session.Session().client("s3", endpoint_url=endpoint)
            client.create_bucket(Bucket="bucket")
            yield client
            client.close()
    finally:
        # All servers of one process have the same buckets.
        httpx.post(f"{endpoint}/moto-api/reset", trust_env=False).raise_for_status()
        server.stop()


def objects_in(client, folder):
    """The bytes of each visible object directly in this folder of the bucket, by its name."""
    listed = client.list_objects_v2(Bucket="bucket", Prefix=f"{folder}/", Delimiter="/").get("Contents", [])
    return {
        each["Key"].rpartition("/")[2]: client.get_object(Bucket="bucket", Key=each["Key"])["Body"].read()
        for each in listed
    }
