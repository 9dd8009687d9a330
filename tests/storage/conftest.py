import uuid

import pytest

from tests.s3 import s3


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    """An empty place on each kind of storage."""
    if request.param == "disk":
        yield str(tmp_path)
        return
    with s3(request.getfixturevalue("endpoint")):
        yield f"s3://bucket/{uuid.uuid4()}"
